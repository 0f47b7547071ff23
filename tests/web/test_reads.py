"""Diffusion reads, with each kind of call that vLLM's structured decision server makes."""

import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from transformers import PreTrainedTokenizerFast

from lfm2_diffusion import Request
from lfm2_diffusion.request.prompt import Raw
from lfm2_diffusion.tasks.read import ReadRequest
from lfm2_diffusion.tasks.sampling import Logprobs
from tests.web.raw import user

MASK, WIDTH = 100, 32
MESSAGES = [{"role": "system", "content": "Answer yes or no."}, *user("Is it raining?")]


def number(name):
    return int(name.removeprefix("token_id:"))


class Gateway:
    """Lays out the canvas as the decision server does: a template with a mask for the label, a turn end, padding."""

    def __init__(self, client, tokenizer):
        self.client, self.tokenizer = client, tokenizer
        self.labels = sorted(self.encode("yes") + self.encode("no"))
        self.slot = len(self.encode("rain:"))
        self.template = [*self.encode("rain:"), MASK, tokenizer.eos_token_id]
        self.canvas = self.template + [tokenizer.eos_token_id] * (WIDTH - len(self.template))

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt_ids(self, thinking=False):
        apply = self.tokenizer.apply_chat_template
        return apply(MESSAGES, add_generation_prompt=True, enable_thinking=thinking).input_ids

    def fields(self, **xargs):
        read = {"seed_canvas": self.canvas, "canvas_length": WIDTH, "max_steps": 1, "read_only": True} | xargs
        return {
            "max_tokens": len(self.template),
            "temperature": 0,
            "logprob_token_ids": self.labels,
            "return_tokens_as_token_ids": True,
            "vllm_xargs": {f"diffusion_{name}": value for name, value in read.items()},
        }

    def chat(self, fields, messages=MESSAGES):
        fields = {"chat_template_kwargs": {"enable_thinking": False}} | fields
        create = self.client.chat.completions.create
        return create(model="dgemma", messages=messages, logprobs=True, top_logprobs=20, extra_body=fields)

    def rows(self, fields, messages=MESSAGES):
        content = self.chat(fields, messages).choices[0].logprobs.content
        return [{number(entry.token): entry.logprob for entry in row.top_logprobs} for row in content]


@pytest.fixture
def gateway(causal_server, causal_folder, client_of):
    return Gateway(client_of(causal_server), PreTrainedTokenizerFast.from_pretrained(causal_folder))


def test_a_row_lists_the_emitted_token_and_then_every_label(gateway):
    reply = gateway.chat(gateway.fields())
    rows = reply.choices[0].logprobs.content
    assert len(rows) == reply.usage.completion_tokens == len(gateway.template)
    assert reply.usage.prompt_tokens == len(gateway.prompt_ids())
    for given, row in zip(gateway.template, rows, strict=True):
        emitted = number(row.token)
        assert emitted != MASK if given == MASK else emitted == given
        assert [number(entry.token) for entry in row.top_logprobs] == list(dict.fromkeys([emitted, *gateway.labels]))
        assert row.top_logprobs[0].logprob == row.logprob


def test_a_read_after_token_ids_equals_the_read_after_the_same_chat(causal_server, gateway):
    create = gateway.client.completions.create
    logprobs = (
        create(model="", prompt=gateway.prompt_ids(), logprobs=20, extra_body=gateway.fields()).choices[0].logprobs
    )
    rows = [{number(name): value for name, value in row.items()} for row in logprobs.top_logprobs]
    assert rows == gateway.rows(gateway.fields())
    first = causal_server.post("/detokenize", {"tokens": [number(logprobs.tokens[0])]}).json()["prompt"]
    assert logprobs.text_offset[:2] == [0, len(first)]


def test_a_constrained_read_is_the_plain_one_renormalised(gateway):
    plain = gateway.rows(gateway.fields())[gateway.slot]
    total = sum(math.exp(plain[label]) for label in gateway.labels)
    expected = {label: plain[label] - math.log(total) for label in gateway.labels}
    assert total < 0.99
    assert gateway.rows(gateway.fields(constrained=1))[gateway.slot] == pytest.approx(expected, abs=1e-3)


def test_a_read_of_one_mask_is_the_same_in_any_number_of_steps(gateway):
    pinned = [slot for slot in range(WIDTH) if slot != gateway.slot]
    assert gateway.rows(gateway.fields(max_steps=4, pinned=pinned)) == gateway.rows(gateway.fields())


@pytest.mark.parametrize("model", ["toy", "causal"])
@pytest.mark.parametrize(("free", "pinned"), [(1, 3), (3, 1)])
def test_a_pinned_mask_is_read_last_and_sees_what_the_free_one_became(request, model, free, pinned):
    server = request.getfixturevalue(f"{model}_server")

    def read(canvas, **xargs):
        xargs |= {"diffusion_seed_canvas": canvas, "diffusion_read_only": True}
        body = {"prompt": "Where is", "logprobs": 3, "temperature": 0, "return_tokens_as_token_ids": True}
        logprobs = server.post("/v1/completions", body | {"vllm_xargs": xargs}).json()["choices"][0]["logprobs"]
        return [*map(number, logprobs["tokens"])], logprobs["top_logprobs"]

    mask = server.get("/api/ready").json()["mask_id"]
    canvas = [400, mask, 410, mask, 420]
    tokens, at_once = read(canvas)
    _, afterwards = read([tokens[free] if slot == free else token for slot, token in enumerate(canvas)])
    _, in_steps = read(canvas, diffusion_max_steps=2, diffusion_pinned=[pinned])
    assert in_steps[free] == pytest.approx(at_once[free], abs=1e-4)
    assert in_steps[pinned] == pytest.approx(afterwards[pinned], abs=1e-4)
    assert afterwards[pinned] != pytest.approx(at_once[pinned], abs=1e-2)


def test_concurrent_reads_equal_reads_made_alone(gateway):
    def read(case):
        return gateway.rows(gateway.fields(), user(f"Case {case}"))

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(read, range(32)))
    assert together == list(map(read, range(32)))
    assert together[0] != together[1]


def test_a_thought_comes_back_as_ids_and_ends_at_a_stop_token(gateway):
    def think(thinking=False, **fields):
        fields |= {"return_tokens_as_token_ids": True}
        create = gateway.client.completions.create
        reply = create(model="", prompt=gateway.prompt_ids(thinking), max_tokens=12, logprobs=0, extra_body=fields)
        return list(map(number, reply.choices[0].logprobs.tokens))

    thought = think()
    assert len(thought) == 12
    # Left to right, a stop token cannot change what comes before it.
    plain = think(mode="ar")
    assert think(mode="ar", stop_token_ids=[plain[-1]]) == plain[: plain.index(plain[-1])]
    assert think(stop_token_ids=[thought[0]]) == []

    fields = {"return_tokens_as_token_ids": True, "max_tokens": 12, "top_logprobs": 0, "stop_token_ids": [MASK]}
    assert [number(row.token) for row in gateway.chat(fields).choices[0].logprobs.content] == thought
    thinking = gateway.chat(fields | {"chat_template_kwargs": {"enable_thinking": True}})
    assert [number(row.token) for row in thinking.choices[0].logprobs.content] == think(thinking=True) != thought


@pytest.mark.parametrize(("max_tokens", "rows"), [(None, WIDTH), (8192, WIDTH), (1, 1)])
def test_the_rows_are_the_lesser_of_max_tokens_and_the_width(gateway, max_tokens, rows):
    assert (
        gateway.rows(gateway.fields() | {"max_tokens": max_tokens})
        == gateway.rows(gateway.fields() | {"max_tokens": WIDTH})[:rows]
    )


def test_samples_are_choices_and_a_streamed_read_is_the_same_read(gateway):
    first, second = gateway.chat(gateway.fields(samples=2)).choices
    create = gateway.client.chat.completions.create
    fields = gateway.fields() | {"chat_template_kwargs": {"enable_thinking": False}}
    chunks = create(model="", messages=MESSAGES, logprobs=True, stream=True, extra_body=fields)
    [streamed] = (chunk.choices[0] for chunk in chunks if chunk.choices[0].logprobs)
    assert first.logprobs == second.logprobs
    assert (streamed.logprobs.content, streamed.delta.content) == (first.logprobs.content, first.message.content)


def test_djev_bidir_lists_half_open_spans(gateway, causal_engine):
    """The engine's spans are compared with `transformers` in `test_nemotron.py`."""

    def through_http(*edges):
        fields = gateway.fields()
        fields["vllm_xargs"]["djev_bidir"] = edges
        row = gateway.rows(fields)[gateway.slot]
        return {label: row[label] for label in gateway.labels}

    prompt = Raw(tuple(gateway.prompt_ids()), bidirectional_spans=((0, 8), (10, 14)))
    read = ReadRequest(canvas=tuple(gateway.canvas), read_only=True)
    plan = causal_engine.plan(Request(), prompt, read.lay_out, logprobs=Logprobs(token_ids=gateway.labels))
    *_, last = causal_engine.run(plan)
    expected, plain = dict(last.samples[gateway.slot].alternatives), through_http()
    assert through_http(0, 8, 10, 14) == pytest.approx(expected, abs=1e-4)
    assert plain != pytest.approx(expected, abs=1e-2)
    assert through_http(3, 4) == plain  # one token has no other to see


@pytest.mark.parametrize("rival", [{"canvas": ["It is", None]}, {"template": "It is ___."}], ids=str)
@pytest.mark.parametrize("read_only", [True, False])
def test_a_canvas_beside_a_seed_canvas_is_refused(gateway, rival, read_only):
    [name] = rival
    with pytest.raises(openai.BadRequestError, match=f"Give {name} or a read") as refusal:
        gateway.chat(gateway.fields(read_only=read_only) | rival)
    assert refusal.value.param == "extra_args"


def test_row_i_is_about_slot_i(toy_server, toy_folder, client_of):
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(toy_folder / "tokenizer.json"))
    *_, last, _ = toy_server.generate(prompt="What is the capital of France?", details=True, max_tokens=16)
    canvas = [token for token in last["ids"] if token is not None]
    canvas[5] = toy_server.get("/api/ready").json()["mask_id"]
    read = {"vllm_xargs": {"diffusion_seed_canvas": canvas, "diffusion_read_only": 1}}
    create = client_of(toy_server).chat.completions.create
    reply = create(model="", messages=user("What is the capital of France?"), logprobs=True, extra_body=read)
    row = reply.choices[0].logprobs.content[5]
    assert (row.token, tokenizer.decode(last["ids"][5])) == (" Paris", " Paris")
    assert row.logprob > math.log(0.9)


@pytest.mark.parametrize(
    "xargs",
    [
        {"diffusion_canvas_length": 0},
        {"diffusion_canvas_length": True},
        {"diffusion_canvas_length": 10**6},
        {"diffusion_seed_canvas": "100"},
        {"diffusion_seed_canvas": []},
        {"diffusion_seed_canvas": [100, True]},
        {"diffusion_seed_canvas": [[100]]},
        {"diffusion_seed_canvas": [100, -1]},
        {"diffusion_seed_canvas": [100, 10**6]},
        {"diffusion_seed_canvas": [100], "diffusion_canvas_length": 2},
        {"diffusion_seed_canvas": [100], "diffusion_pinned": [1]},
        {"diffusion_pinned": [0]},
        {"diffusion_max_steps": 0},
        {"diffusion_max_steps": 1.5},
        {"diffusion_read_only": 2},
        {"diffusion_read_only": "true"},
        {"diffusion_constrained": True},
        {"diffusion_samples": 0},
        {"djev_bidir": [0]},
        {"djev_bidir": [0, 10**6]},
    ],
    ids=str,
)
def test_a_bad_read_is_refused_as_vllm_refuses_it(causal_server, xargs):
    for path, prompt in (("/v1/chat/completions", {"messages": MESSAGES}), ("/v1/completions", {"prompt": "a"})):
        response = causal_server.post(path, prompt | {"vllm_xargs": xargs})
        assert (response.status_code, response.json()["error"]["param"]) == (400, "extra_args")


@pytest.mark.parametrize(
    "change",
    [{"logprob_token_ids": list(range(129))}, {"logprob_token_ids": [10**6]}, {"logprobs": False, "top_logprobs": 0}],
)
def test_bad_label_ids_are_refused(gateway, change):
    with pytest.raises(openai.BadRequestError) as refusal:
        gateway.chat(gateway.fields() | change)
    assert refusal.value.param == "logprob_token_ids"
