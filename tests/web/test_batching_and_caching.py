"""What callers see of continuous batching and prefix caching."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from lfm2_diffusion.backends.int8.kernels import usable_kernels
from tests.web.raw import user

native = pytest.mark.skipif(usable_kernels() == ["torch"], reason="only the native kernels keep every bit")


@native
def test_reuse_is_reported_on_every_route_and_a_salt_prevents_it(causal_server, client_of):
    ask = {"messages": user("Tell me about the tides. " * 5), "max_tokens": 4, "mode": "ar", "cache_salt": "tides"}
    before = causal_server.metric("lfm2_cached_tokens_total")
    first, second = (causal_server.generate(**ask)[-1]["usage"] for _ in range(2))
    assert (first["cached_tokens"], second["cached_tokens"]) == (0, second["prompt_tokens"] - 1)
    assert causal_server.metric("lfm2_cached_tokens_total") - before == second["cached_tokens"]
    assert 0 < causal_server.metric("lfm2_pool_bytes") <= causal_server.metric("lfm2_pool_limit_bytes")

    def create(salt, **options):
        fields = {"model": "", "messages": ask["messages"], "max_tokens": 4, "extra_body": {"cache_salt": salt}}
        return client_of(causal_server).chat.completions.create(**fields, **options)

    assert create("tides", n=3).usage.prompt_tokens_details.cached_tokens == second["cached_tokens"]
    assert create("other", n=3).usage.prompt_tokens_details.cached_tokens == 0
    *_, last = create("other", stream=True, stream_options={"include_usage": True})
    assert last.usage.prompt_tokens_details.cached_tokens == second["cached_tokens"]


def sender(address, **headers):
    return {
        "environ_overrides": {"REMOTE_ADDR": address},
        "headers": {name.replace("_", "-"): value for name, value in headers.items()},
    }


ONE, OTHER = "8.8.8.8", "8.8.4.4"  # only names for callers: the app runs in this process
PLAIN_NGINX = {"environ_overrides": {"SERVER_PROTOCOL": "HTTP/1.0"}}


@native
@pytest.mark.parametrize(
    ("hops", "first", "second", "reuses"),
    [
        (0, {}, {}, True),
        (0, sender(ONE), sender(ONE), False),
        (0, sender(ONE), sender(OTHER), False),
        (0, sender("2606:4700::1"), sender("2606:4700::2"), False),
        (0, sender("172.17.0.1"), sender("172.17.0.1"), False),
        (0, *[sender("127.0.0.1", X_Forwarded_For=ONE)] * 2, False),
        (0, PLAIN_NGINX, PLAIN_NGINX, False),
        (1, *[sender("10.0.0.1", X_Forwarded_For=ONE)] * 2, False),
        (0, *[sender("127.0.0.1", Host="tunnel.example")] * 2, False),
        (0, *[sender("127.0.0.1", Host="localhost:9000")] * 2, False),
        (1, sender("10.0.0.1", X_Forwarded_For=ONE), sender("10.0.0.1", X_Forwarded_For=f"{ONE}, {OTHER}"), False),
        (2, *[sender("10.0.0.1", X_Forwarded_For=ONE)] * 2, False),
    ],
)
def test_without_a_salt_only_a_program_on_this_machine_reuses(app_of, causal_engine, hops, first, second, reuses):
    client = app_of(causal_engine, proxy_hops=hops).test_client()

    def cached(who, **fields):
        usage = client.post("/v1/completions", json={"prompt": "My secret is", "max_tokens": 1} | fields, **who).json[
            "usage"
        ]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert (cached(first), cached(second) > 0) == (0, reuses)
    assert (cached(first, cache_salt="ours"), cached(second, cache_salt="ours") > 0) == (0, True)


@native
def test_in_a_space_only_the_choices_of_one_request_share_their_prompt(app_of, causal_engine, monkeypatch):
    monkeypatch.setenv("SPACE_ID", "owner/name")
    app = app_of(causal_engine)
    for _ in range(2):
        usage = (
            app.test_client()
            .post("/v1/completions", json={"prompt": "My secret is", "max_tokens": 1, "n": 2})
            .json["usage"]
        )
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    assert app.extensions["service"].scheduler.totals.cached_tokens == 2 * (usage["prompt_tokens"] - 1)


@native
def test_choices_written_together_are_those_written_alone_streamed_or_not(causal_server, client_of):
    def create(**options):
        return client_of(causal_server).completions.create(
            model="", max_tokens=20, temperature=1, logprobs=1, **options
        )

    singly = [create(prompt=prompt, seed=seed).choices[0] for prompt in ("One", "Two") for seed in range(5, 11)]
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(create, prompt=["One", "Two"], seed=5, n=6)
        chunks = [chunk.choices[0] for chunk in create(prompt=["One", "Two"], seed=5, n=6, stream=True)]
    assert [(one.index, one.text, one.logprobs) for one in whole.result().choices] == [
        (index, one.text, one.logprobs) for index, one in enumerate(singly)
    ]
    assert ["".join(one.text for one in chunks if one.index == index) for index in range(12)] == [
        one.text for one in singly
    ]
    assert [one.index for one in chunks] != sorted(one.index for one in chunks)


def test_too_many_logprobs_are_refused_before_any_pass(toy_server, client_of):
    before = toy_server.metric("lfm2_passes_total")
    read = {"diffusion_canvas_length": 512, "diffusion_read_only": True}
    extra = {"logprob_token_ids": list(range(128)), "vllm_xargs": read}
    with pytest.raises(openai.BadRequestError, match=r"64 choices of 512 slots with 129 .* the limit is 524288"):
        client_of(toy_server).completions.create(model="", prompt="Hi", n=64, logprobs=0, extra_body=extra)
    assert toy_server.metric("lfm2_passes_total") == before


@pytest.mark.parametrize("details", [False, True])
@pytest.mark.parametrize("server", ["toy_server", "causal_server"])
def test_deltas_add_up_to_the_whole_frames(request, server, details):
    ask = {"prompt": "Where is Rome?", "max_tokens": 200, "seed": 1, "details": details}
    whole, deltas = (request.getfixturevalue(server).generate(**ask, delta=delta)[:-1] for delta in (False, True))
    assert deltas[0] == whole[0]
    for before, delta, frame in zip(whole[:-1], deltas[1:], whole[1:], strict=True):
        for name, changes in delta.pop("changed").items():
            assert all(before[name][int(slot)] != entry for slot, entry in changes.items())
            delta[name] = [changes.get(str(slot), entry) for slot, entry in enumerate(before[name])]
        assert delta | {"ms": 0} == frame | {"ms": 0}


@native
def test_a_prediction_changes_no_text_and_is_counted(causal_server, client_of):
    def create(**options):
        fields = {"model": "", "extra_body": {"mode": "speculative"}}
        return client_of(causal_server).chat.completions.create(**ask, **fields, **options)

    ask = {"messages": user("Hi"), "max_tokens": 24, "temperature": 1, "seed": 1}
    plain = create()
    assert plain.usage.completion_tokens_details is None
    text = plain.choices[0].message.content
    usage = causal_server.generate(**ask, mode="speculative", prediction=text)[-1]["usage"]
    assert usage["accepted_prediction_tokens"] > 0
    for content in (text, [{"type": "text", "text": text[:5]}, {"type": "text", "text": text[5:]}]):
        reply = create(prediction={"type": "content", "content": content})
        assert reply.choices[0].message.content == text
        assert reply.usage.completion_tokens_details.model_dump(exclude_none=True).items() <= usage.items()
    with pytest.raises(openai.BadRequestError, match="prediction has"):
        create(prediction={"type": "content", "content": "word " * 9000})
