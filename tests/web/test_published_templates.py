"""Thoughts and calls under published chat templates, which `trl` ships. A script takes the place of the weights."""

import json
import threading
from collections import defaultdict
from contextlib import ExitStack
from importlib.metadata import distribution
from types import SimpleNamespace

import openai
import pytest
import requests
import torch
from transformers import AutoTokenizer
from werkzeug.serving import make_server

from lfm2_diffusion import Request, load
from lfm2_diffusion.training.prompts import OwnPrompts
from lfm2_diffusion.web.openai.bodies import ChatBody
from tests import causal_checkpoints
from tests.models.test_causal import edit_tokenizer_config
from tests.web.raw import user

QWEN_TAGS = ["<tool_call>", "</tool_call>"]
KINDS = {
    "qwen2_5": ("qwen2", QWEN_TAGS),
    "qwen3": ("qwen3", QWEN_TAGS),
    "llama3_2": ("llama", ["<|python_tag|>"]),
    "deepseek_r1_distill": ("qwen3", []),
    "gemma": ("qwen2", []),
}
WITH_TOOLS = ("qwen2_5", "qwen3", "llama3_2")
THOUGHT = "Let me see.\n\nYes."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tells it.", "parameters": CITY}}
    for name in ("weather", "time")
]


def published(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


class Scripted:
    """It goes on with the text of `reply`, in the longest tokens that spell that."""

    def __init__(self, folder, name):
        self.name, self.stock = name, AutoTokenizer.from_pretrained(folder)
        self.engine, self.seen = load(folder, backend="float", threads=1), defaultdict(dict)
        self.spellings = [self.engine.tokenizer.spelling(token) for token in range(self.engine.config.vocab_size)]
        self.engine.backend._logits = self.logits
        self.engine.backend.copy_cache = lambda source, target, _: self.seen[target].update(self.seen[source])

    def logits(self, batch):
        found = []
        for cache, pass_ in batch:
            self.seen[cache].update(enumerate(pass_.ids, pass_.start))
            logits = torch.zeros(len(pass_.outputs), len(self.spellings))
            for row, output in zip(logits, pass_.outputs, strict=True):
                skipped = range(*pass_.kv_skip[output]) if pass_.kv_skip else ()
                ids = [self.seen[cache][at] for at in range(pass_.kv_end[output]) if at not in skipped]
                rest = self.rest(b"".join(self.spellings[token] for token in ids).decode(errors="ignore")).encode()
                row += torch.tensor([30.0 + 4 * len(one) if rest.startswith(one) else 0 for one in self.spellings])
            found.append(logits)
        return found

    def rest(self, text):
        opening = "assistant<|end_header_id|>\n\n" if "llama" in self.name else "assistant\n"
        before, _, written = text.rpartition("<\uff5cAssistant\uff5c>" if "r1" in self.name else opening)
        reply, end = self.reply(before), self.stock.eos_token
        if self.name in ("qwen3", "deepseek_r1_distill"):
            reply = f"<think>\n{'' if written.startswith(f'<think>{2 * chr(10)}') else THOUGHT}\n</think>\n\n{reply}"
        if not written.startswith("<|python_tag|>") and written:
            reply = reply.removeprefix("<|python_tag|>")
        return (reply + end).removeprefix(written) if reply.startswith(written) else end

    def reply(self, chat):
        due = [name for name in ("weather", "time") if f"{name} is known" not in chat and "in Paris" in chat]
        if due and "llama" in self.name:
            return f'<|python_tag|>{{"name": "{due[0]}", "parameters": {{"city": "Paris"}}}}'
        call = f'<tool_call>\n{{"name": "{due[0]}", "arguments": {{"city": "Paris"}}}}\n</tool_call>' if due else ""
        return call or "It is fine.\n\nGo out."


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def model(name):
        if name not in made:
            (kind, tags), folder = KINDS[name], tmp_path_factory.mktemp(name)
            causal_checkpoints.write(folder, kind, more_tokens=tags)
            edit_tokenizer_config(folder, chat_template=published(name))
            (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6, "top_k": 20}')
            made[name] = Scripted(folder, name)
        return made[name]

    return model


@pytest.fixture
def client_for(models, app_of, client_of):
    def client(name):
        server = make_server("127.0.0.1", 0, app_of(models(name).engine), threaded=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        servers.callback(server.server_close)
        servers.callback(server.shutdown)
        return client_of(SimpleNamespace(url=f"http://127.0.0.1:{server.port}"))

    with ExitStack() as servers:
        yield client


def round_of(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    asked = {"role": "assistant", "content": "", "reasoning_content": "A call.", "tool_calls": [call]}
    return [asked, {"role": "tool", "tool_call_id": "c1", "content": " Sunny é.\n"}]


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize("options", [{}, {"enable_thinking": False}, {"enable_thinking": True}])
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_prompts_are_those_of_transformers(models, client_for, name, options, tools):
    model, url = models(name), str(client_for(name).base_url).replace("v1/", "tokenize")
    system = [{"role": "system", "content": "Be brief. "}]
    for start, has_round in [(user("    x = 1\n"), False), (system + user("Hi"), True)]:
        ours, theirs = (start + round_of(one) * has_round for one in ('{"city": "Åre"}', {"city": "Åre"}))
        expected = model.stock.apply_chat_template(theirs, tools, add_generation_prompt=True, **options).input_ids
        fields = {"messages": ours, "tools": tools, "chat_template_kwargs": options}
        [plan] = ChatBody.model_validate(fields).plans(model.engine)
        assert [*plan.prompt.ids] == expected == requests.post(url, json=fields, timeout=30).json()["tokens"]


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_chain_of_two_calls(client_for, name, stream):
    def reply():
        if not stream:
            return completions.create(model="", messages=messages, tools=TOOLS).choices[0].message
        with completions.stream(model="", messages=messages, tools=TOOLS) as events:
            return events.get_final_completion().choices[0].message

    completions, messages = client_for(name).chat.completions, user("What are the weather and the time in Paris?")
    for tool in ("weather", "time"):
        [call] = (message := reply()).tool_calls
        assert (call.function.name, call.function.arguments) == (tool, '{"city": "Paris"}')
        assert getattr(message, "reasoning_content", None) == (THOUGHT if name == "qwen3" else None)
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": f"The {tool} is known."}]
    assert reply().content == "It is fine.\n\nGo out."


def test_the_token_that_ends_a_call_is_within_its_grammar(models):
    engine = models("qwen2_5").engine
    [plan] = ChatBody(messages=user("In Paris?"), tools=TOOLS[:1], tool_choice="required").plans(engine)
    matcher = plan.task.branches["weather"].task.grammar.past("weather:").start()
    for token in engine.tokenizer.encode(' {"city": "Paris"}}\n'):
        assert (matcher := matcher.after(token))
    assert matcher.is_whole


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_a_thought_comes_apart_and_no_stop_fires_within_it(client_for, name):
    client, fields = client_for(name), {"model": "", "messages": user("Hi"), "stop": ["\n\n"]}
    whole = client.chat.completions.create(**fields)
    message, usage = whole.choices[0].message, whole.usage
    assert (message.reasoning, message.reasoning_content, message.content) == (THOUGHT, THOUGHT, "It is fine.")
    assert 0 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens
    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**fields, stream=True)]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == THOUGHT
    assert "".join(delta.content or "" for delta in deltas) == "It is fine."

    with client.responses.stream(model="", input="Hi") as events:
        streamed = "".join(event.delta for event in events if event.type == "response.reasoning_text.delta")
        response = events.get_final_response()
    assert streamed == response.output[0].content[0].text == THOUGHT and response.output_text.startswith("It is fine.")
    cut = client.chat.completions.create(**fields, max_tokens=4).choices[0]
    assert (cut.finish_reason, cut.message.content) == ("length", "") and THOUGHT.startswith(cut.message.reasoning)


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_every_interface_can_turn_thinking_off(models, client_for, name):
    client, engine = client_for(name), models(name).engine
    message = client.chat.completions.create(model="", messages=user("Hi"), reasoning_effort="none").choices[0].message
    [item] = client.responses.create(model="", input="Hi", reasoning={"effort": "none"}).output
    direct, thought = (engine.answer(Request(prompt="Hi", reasoning_effort=effort)) for effort in ("none", None))
    assert message.content == item.content[0].text == direct.text == thought.text and not hasattr(message, "reasoning")
    assert (direct.reasoning, thought.reasoning) == ("", THOUGHT)
    assert "".join(thought.tokens[thought.reasoning_tokens :]) == thought.text


def test_a_grammar_is_never_written_within_a_thought(client_for):
    create, fields = client_for("qwen3").chat.completions.create, {"response_format": {"type": "json_object"}}
    with pytest.raises(openai.BadRequestError, match="no room for a thought"):
        create(model="", messages=user("Hi"), **fields, extra_body={"chat_template_kwargs": {"enable_thinking": True}})
    reply = create(model="", messages=user("Hi"), max_tokens=4, reasoning_effort="high", **fields)
    assert reply.choices[0].message.content.startswith("{")


def test_only_a_thought_is_sampled_as_the_checkpoint_says(models):
    def sampling(name, **fields):
        return (found := models(name).engine.plan(Request(prompt="Hi", **fields)).sampling).temperature, found.top_k

    assert (sampling("qwen3"), sampling("qwen3", temperature=0)) == ((0.6, 20), (0, 20))
    assert sampling("qwen3", reasoning_effort="none") == sampling("qwen2_5") == (0, 0)


def test_convert_asks_for_answers_and_not_for_thoughts(models):
    engine = models("qwen3").engine
    assert engine.tokenizer.decode(OwnPrompts(engine, None)._encoded((), "Hi").ids).endswith("</think>\n\n")


def test_results_are_matched_to_their_calls_by_id(models):
    def prompt(*order):
        calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("weather", "time")]
        results = [{"role": "tool", "tool_call_id": name, "content": f"Of {name}."} for name in order]
        [plan] = ChatBody(messages=[*user("Hi"), {"role": "assistant", "tool_calls": calls}, *results]).plans(engine)
        return engine.tokenizer.decode(plan.prompt.ids)

    engine = models("qwen2_5").engine
    assert (text := prompt("time", "weather")) == prompt("weather", "time")
    assert text.index("Of weather") < text.index("Of time")


@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_template_for_tools_is_chosen_as_in_transformers(tmp_path, in_a_file):
    causal_checkpoints.write(tmp_path, "qwen2", more_tokens=QWEN_TAGS)
    templates = {"default": causal_checkpoints.TEMPLATES["qwen2"], "tool_use": published("qwen2_5")}
    if in_a_file:
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(templates["tool_use"])
        (tmp_path / "chat_template.jinja").write_text(templates["default"])
    else:
        edit_tokenizer_config(
            tmp_path, chat_template=[{"name": key, "template": one} for key, one in templates.items()]
        )
    engine, stock = load(tmp_path, backend="float", threads=1), AutoTokenizer.from_pretrained(tmp_path)
    for tools in (None, TOOLS):
        [plan] = ChatBody(messages=user("Hi"), tools=tools).plans(engine)
        assert [*plan.prompt.ids] == stock.apply_chat_template(user("Hi"), tools, add_generation_prompt=True).input_ids


def test_fields_and_answers_need_no_system_role(models):
    engine = models("gemma").engine
    with pytest.raises(ValueError, match="System role"):
        engine.plan(Request(messages=[{"role": "system", "content": "Hi"}, *user("Hi")]))
    assert json.dumps(engine.extract("name", ["Ada"])[0]["values"]).startswith('{"name"')
    assert engine.classify("Is it so?", ["yes", "no"], ["It is."])[0]["label"] in ("yes", "no")
