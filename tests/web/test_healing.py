"""A completion's prompt may end anywhere."""

import pytest
import torch

from lfm2_diffusion import load
from lfm2_diffusion.web.openai.bodies import CompletionBody
from tests.models.test_nemotron import ministral

PROMPTS = ["The capital of France is ", "It is on th", "One and t", "Say hello a"]


def test_the_answer_begins_with_the_likeliest_way_to_cover_the_prompts_end(causal_folder):
    engine, library = load(causal_folder, backend="float", threads=1), ministral(causal_folder)
    tokenizer, healed = engine.tokenizer, 0
    texts = {token: tokenizer.decode([token]) for token in range(tokenizer.size)}
    for prompt in PROMPTS:
        ids = tokenizer.encode_raw(prompt, True)
        logprobs = library(torch.tensor([ids])).logits[0].detach().log_softmax(-1)
        before, ways = 0.0, []
        for place in range(len(ids) - 3, len(ids)):
            owed = tokenizer.decode(ids[place:])
            longer = (token for token, text in texts.items() if text.startswith(owed) and text != owed)
            ways += [(before + logprobs[place - 1, token], texts[token].removeprefix(owed)) for token in longer]
            before += logprobs[place - 1, ids[place]]
        _, rest = max([*ways, (before, None)])
        [plan] = CompletionBody(prompt=prompt, max_tokens=1).plans(engine)
        [last] = engine.finish_all([plan])
        assert last.text == (rest or texts[int(logprobs[-1].argmax())])
        healed += rest is not None
    assert healed


@pytest.mark.parametrize("server", ["toy_server", "causal_server"])
def test_a_healed_answer_streams_echoes_and_stops_as_any_other(request, server, client_of):
    def complete(**fields):
        return client.completions.create(model="any", prompt=PROMPTS[0], max_tokens=6, **fields)

    client = client_of(request.getfixturevalue(server))
    text = complete().choices[0].text
    assert "".join(chunk.choices[0].text for chunk in complete(stream=True)) == text
    assert complete(echo=True).choices[0].text == PROMPTS[0] + text
    assert complete(stop=" ").choices[0].text == text.partition(" ")[0]


def test_ids_and_logprobs_keep_the_prompts_own_tokens(causal, causal_engine):
    def text(prompt, **fields):
        return causal.completions.create(model="any", prompt=prompt, max_tokens=3, **fields).choices[0].text

    ids = causal_engine.tokenizer.encode_raw(PROMPTS[0], True)
    assert text(ids) == text(PROMPTS[0], logprobs=0) != text(PROMPTS[0])
