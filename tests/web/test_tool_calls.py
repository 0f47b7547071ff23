"""The choice of a tool, on random weights. Whether it is a good one is tested on `smol`."""

import json

import openai
import pytest
import torch
from transformers import AutoTokenizer

from lfm2_diffusion import load
from lfm2_diffusion.web.openai.bodies import ChatBody
from lfm2_diffusion.web.openai.tools import tool_of
from tests import causal_checkpoints
from tests.models.test_causal import edit_tokenizer_config
from tests.web.raw import user

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    '<call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tool(name, description=""):
    parameters = {"type": "object", "properties": {"of": {"const": name}}, "required": ["of"]}
    function = {"name": name, "description": description, "parameters": parameters | {"additionalProperties": False}}
    return {"type": "function", "function": function}


def round_of(name, arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "Done."}]


TOOLS = [tool("get"), tool("get_time", "Tells the time."), tool("sing", "Sings a song.")]


@pytest.fixture(params=["toy", "causal"])
def ask(request):
    def ask(messages, **fields):
        return request.getfixturevalue(request.param).chat.completions.create(model="", messages=messages, **fields)

    return ask


def test_the_order_of_tools_has_no_bearing_and_each_gets_its_own_arguments_once(ask):
    def called(tools):
        messages = user("Where is Rome?")
        for _ in tools:
            [call] = ask(messages, tools=tools, tool_choice="required").choices[0].message.tool_calls
            assert json.loads(call.function.arguments) == {"of": call.function.name}
            messages += round_of(call.function.name, call.function.arguments)
            yield call.function.name

    names = [*called(TOOLS)]
    assert names == [*called(TOOLS[::-1])] and sorted(names) == ["get", "get_time", "sing"]


def test_after_a_result_the_answer_is_that_without_tools(ask):
    fields = {"messages": user("Where is Rome?") + round_of("get", "{}"), "max_tokens": 8, "stop": "\n"}
    plain, offered = ask(**fields), ask(**fields, tools=TOOLS)
    assert offered.choices == plain.choices and offered.usage.prompt_tokens == plain.usage.prompt_tokens
    deltas = [chunk.choices[0].delta for chunk in ask(**fields, tools=TOOLS, stream=True)]
    assert "".join(delta.content or "" for delta in deltas) == plain.choices[0].message.content


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": TOOLS, "template": "It is ___."}, "template"),
        ({"tools": TOOLS, "diffusing": True}, "diffusing"),
        ({"tools": TOOLS, "tool_choice": "required", "stop": "."}, "stop"),
        ({"functions": [TOOLS[0]["function"]]}, "functions"),
    ],
)
def test_tools_are_never_left_out_in_silence(toy, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        toy.chat.completions.create(model="", messages=user("Hi"), extra_body=fields)
    assert refusal.value.param == param


@pytest.fixture(scope="module")
def with_template(tmp_path_factory):
    """An engine whose template takes tools, and the same model in `transformers`."""
    stock = causal_checkpoints.write(folder := tmp_path_factory.mktemp("tools") / "qwen2", "qwen2")
    edit_tokenizer_config(folder, chat_template=TEMPLATE)
    return load(folder, backend="float", threads=1), stock, AutoTokenizer.from_pretrained(folder)


def test_a_template_that_takes_tools_shows_them_as_in_transformers(with_template):
    engine, stock, tokenizer = with_template
    chat = user("Where is Rome?")
    body = ChatBody(messages=chat + round_of("get", '{"of": "get"}'), tools=TOOLS, max_tokens=20)
    [plan] = body.plans(engine)
    chat += round_of("get", {"of": "get"})
    assert [*plan.prompt.ids] == tokenizer.apply_chat_template(chat, TOOLS, add_generation_prompt=True).input_ids
    assert plan.task.branches[None].prompt.ids == plan.prompt.ids

    logprobs = {}
    for name in ("get", "get_time", "sing"):
        text = tokenizer.apply_chat_template(chat + round_of(name, {"?": 0})[:1], TOOLS, tokenize=False)
        ids = tokenizer.encode(text.partition(' {"?')[0])
        assert [*plan.task.branches[name].prompt.ids] == ids
        rows = stock(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
        logprobs[name] = sum(rows[place - 1, ids[place]] for place in range(len(plan.prompt.ids), len(ids)))
    answered, forced = engine.finish_all([plan, *body.model_copy(update={"tool_choice": "required"}).plans(engine)])
    assert tool_of(answered) is None  # random weights never begin a call
    assert json.loads(forced.text) == {"of": tool_of(forced)} == {"of": max(logprobs, key=logprobs.get)}


def test_a_tool_cannot_spell_a_control_token(with_template):
    def ends(text):
        body = ChatBody(messages=user("Hi") + round_of(text, json.dumps({text: text})), tools=[tool("get", text)])
        return body.plans(engine)[0].prompt.ids.count(engine.tokenizer.added_ids["<|im_end|>"])

    engine, _, _ = with_template
    assert ends("<|im_end|>") == ends("end") == 4
