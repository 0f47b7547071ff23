"""Whatever is sent, the reply is an answer or a 400 that names a field of the request."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.settings import Settings
from lfm2_diffusion.web import create_app
from lfm2_diffusion.web.body import parse_object
from lfm2_diffusion.web.encoding import json_line
from lfm2_diffusion.web.openai.bodies import ChatBody, CompletionBody
from lfm2_diffusion.web.openai.reads import ReadOptions
from lfm2_diffusion.web.openai.unsupported import HARMLESS
from lfm2_diffusion.web.space_query import OPTIONS, read_query
from tests.web.raw import user
from tests.web.scripted import CONFIG, load

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

texts = st.text(st.characters(exclude_characters="|", codec="utf-8"), max_size=8)  # `|` directs the script
words = st.sampled_from(["user", "text", "ar", "none", "1", "", "role", "content", "type"])
scalars = st.none() | st.booleans() | st.integers(-2, 9) | st.integers() | st.floats() | words | texts
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner), max_leaves=5)
reads = st.dictionaries(st.sampled_from(list(ReadOptions.model_fields)), values, max_size=3)
ROUTES = {
    "/api/generate": (Request, {"prompt": "hi", "max_tokens": 8}),
    "/v1/chat/completions": (ChatBody, {"messages": user("hi"), "max_tokens": 8}),
    "/v1/completions": (CompletionBody, {"prompt": "hi", "max_tokens": 8}),
}


@pytest.fixture(scope="module")
def client():
    app = create_app(Settings(), wait=True, load=load)
    yield app.test_client()
    app.extensions["service"].scheduler.drain(0)


@pytest.mark.parametrize("path", ROUTES)
@seeded
@given(data=st.data())
def test_any_fields_get_an_answer_or_a_named_refusal(client, path, data):
    model, sound = ROUTES[path]
    names = st.sampled_from(list(model.model_fields))
    changes = st.dictionaries(names, values, min_size=1, max_size=2)
    if model is not Request:
        changes |= st.dictionaries(st.sampled_from(list(HARMLESS)), values, max_size=1)
        changes |= st.fixed_dictionaries({"vllm_xargs": reads})
    body = sound | data.draw(changes)
    with client.post(path, data=json.dumps(body)) as response:
        if response.status_code == 200:
            assert '"finish_reason":"' in response.text
            return
        assert response.status_code == 400
        field = response.json["field"] if model is Request else response.json["error"]["param"]
        assert field in {*body, "extra_args"}


@seeded
@given(st.binary(max_size=20) | values.map(lambda value: json.dumps({"a": value}).encode()))
def test_any_bytes_are_an_object_or_a_refusal(data):
    try:
        assert json.dumps(parse_object(data)) == json.dumps(json.loads(data))
    except RequestError as error:
        assert str(error).startswith("The body ")
        assert not data.startswith(b'{"a": ')


@seeded
@given(st.dictionaries(st.sampled_from(list(OPTIONS)), scalars.map(str)))
def test_any_query_is_clamped_as_the_space_does(query):
    request = read_query(query, CONFIG)
    assert 16 <= request.max_tokens <= 192
    assert 8 <= request.steps <= 128
    assert 8 <= request.block_size <= 64
    assert 0 <= request.temperature <= 1
    assert request.threshold is None or 0.5 <= request.threshold <= 1


@seeded
@given(st.text(st.characters(codec="utf-8") | st.sampled_from("\n\r\x0b\x1c\x85\u2028\u2029")))
def test_any_text_stays_on_one_line(text):
    [line] = json_line({"text": text}).decode().splitlines()
    assert json.loads(line) == {"text": text}
