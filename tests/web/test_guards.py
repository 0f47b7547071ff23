"""The key, CORS, headers, limits, and what the log and metrics may hold."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest
import requests

from lfm2_diffusion.settings import Settings
from lfm2_diffusion.tasks.classify import Classification
from tests.serving import eventually, serve
from tests.web.raw import connect, user
from tests.web.scripted import APP, engine_for

KEY = "open-sesame"
ORIGIN = "https://app.example"
OPEN = {"/", "/static/<path:filename>", "/health", "/api/ready", "/metrics", "/openapi.json"}
GUARDED = [
    ("GET", "/api/generate?prompt=hi", None),
    ("HEAD", "/api/generate?prompt=hi", None),
    ("POST", "/api/generate", {"prompt": "hi"}),
    ("POST", "/v1/chat/completions", {"messages": user("hi")}),
    ("POST", "/v1/completions", {"prompt": "hi"}),
    ("GET", "/v1/models", None),
]


@pytest.fixture(scope="module")
def guarded():
    with serve(app=APP, api_key=KEY, cors_origins=f"{ORIGIN}, http://[::1]:3000") as server:
        yield server


@pytest.mark.parametrize(("method", "path", "body"), GUARDED)
def test_the_key_guards_the_model(guarded, method, path, body):
    def call(authorization):
        return requests.request(method, guarded.url + path, json=body, headers={"Authorization": authorization})

    for wrong in (None, "Bearer", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer sésame"):
        response = call(wrong)
        assert (response.status_code, response.headers["WWW-Authenticate"].strip()) == (401, "Bearer")
    assert call(f"Bearer {KEY}").status_code == call(f"bearer  {KEY}").status_code == 200
    assert KEY[:-1] not in guarded.log


@pytest.mark.parametrize(
    ("settings", "headers", "status"), [({"api_key": KEY}, {}, 401), ({}, {"Sec-Fetch-Site": "cross-site"}, 403)]
)
def test_every_route_is_closed_unless_it_is_known_to_be_open(app_of, settings, headers, status):
    app = app_of(engine_for(Settings()), **settings)
    app.add_url_rule("/new", "new", lambda: "a route that somebody adds")
    for rule in app.url_map.iter_rules():
        for method in rule.methods - {"OPTIONS"}:
            with app.test_client().open(re.sub("<.*>", "main.js", rule.rule), method=method, headers=headers) as reply:
                assert reply.status_code == (200 if rule.rule in OPEN else status), (method, rule)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Sec-Fetch-Site": "same-origin", "Origin": "https://behind.a.proxy"}, 200),
        ({"Sec-Fetch-Site": "none"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Origin": ORIGIN}, 200),
        ({"Origin": "http://localhost"}, 200),
        ({"Origin": "http://behind.a.proxy", "X-Requested-With": "page"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Origin": "https://other.example"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://["}, 403),
        ({"Referer": "http://other.example/page"}, 403),
    ],
)
def test_another_sites_page_runs_the_model_only_if_it_is_named(app_of, headers, status):
    client = app_of(engine_for(Settings()), cors_origins=ORIGIN).test_client()
    with client.post("/v1/completions", data='{"prompt": "hi"}', headers=headers) as reply:
        assert reply.status_code == status and ("LFM2_CORS_ORIGINS" in reply.text) == (status == 403)


def test_the_page_and_the_probes_need_no_key(guarded, client_of):
    assert {guarded.get(path).status_code for path in ("/", "/health", "/metrics", "/openapi.json")} == {200}
    assert guarded.get("/api/ready").json()["auth"] is True
    with pytest.raises(openai.AuthenticationError):
        client_of(guarded, "wrong").models.list()


def test_cors_is_for_the_named_origins_alone(guarded, scripted):
    def preflight(server, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        return requests.options(f"{server.url}/v1/completions", headers={"Origin": origin} | asked)

    for origin in (ORIGIN, "http://[::1]:3000"):
        reply = preflight(guarded, origin)
        assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (200, origin)
        assert reply.headers["Access-Control-Allow-Headers"] == "authorization"
    for server, origin in [(guarded, f"{ORIGIN}.other.example"), (guarded, "https://appxexample"), (scripted, ORIGIN)]:
        assert "Access-Control-Allow-Origin" not in preflight(server, origin).headers
    refusal = guarded.get("/v1/models", headers={"Origin": ORIGIN})
    assert (refusal.status_code, refusal.headers["Access-Control-Allow-Origin"]) == (401, ORIGIN)


def test_the_page_runs_only_its_own_scripts_and_may_be_framed(scripted):
    headers = scripted.get("/").headers
    assert "default-src 'none'; script-src 'self';" in headers["Content-Security-Policy"]
    assert "frame-ancestors" not in headers["Content-Security-Policy"]
    assert "X-Frame-Options" not in headers
    script = scripted.get("/static/main.js").headers
    assert (script["Content-Type"], script["Cache-Control"]) == ("text/javascript; charset=utf-8", "no-cache")


@pytest.mark.parametrize(
    ("data", "status", "words"),
    [
        (b"", 400, "not JSON"),
        (b'{"prompt": "hi",\n}', 400, "line 2, column 1"),
        (b'["hi"]', 400, "a JSON object"),
        (b'{"prompt": "caf\xe9"}', 400, "UTF-8"),
        (b'{"prompt": "\\ud83e"}', 400, "Unicode"),
        (b'{"seed": ' + b"1" * 5000 + b"}", 400, "too many digits"),
        (b'{"a": ' + b"[" * 70 + b"]" * 70 + b"}", 400, "limit of 64 levels"),
        (b"[" * 100_000, 400, "limit of 64 levels"),
        (b" " * (2**20 + 1), 413, "limit of 1048576 bytes"),
        ([b" " * 2**19] * 2 + [b"{}"], 413, "limit of 1048576 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("path", ["/api/generate", "/v1/chat/completions"])
def test_a_bad_body_is_refused_with_its_cause(scripted, path, data, status, words):
    response = scripted.post(path, data=iter(data) if isinstance(data, list) else data)
    error = response.json()["error"]
    assert response.status_code == status
    assert words in (error["message"] if path.startswith("/v1") else error)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_is_read_as_editors_save_it_and_curl_sends_it(scripted, encoding):
    data = '{\r\n  "prompt": "café"\r\n}\r\n'.encode(encoding)
    response = scripted.post("/api/generate", data=data, headers={"Content-Type": "application/x-www-form-urlencoded"})
    assert json.loads(response.content.splitlines()[-1])["text"] == "café"


def test_a_wrong_path_or_method_is_json_too(scripted):
    assert scripted.get("/v1/embeddings").json()["error"]["code"] == "not_found"
    assert "it has /v1/chat/completions" in scripted.post("/chat/completions").json()["error"]
    assert scripted.post("/v1/completions/", {"prompt": "a"}, allow_redirects=False).status_code == 200
    wrong = scripted.get("/v1/completions")
    assert (wrong.status_code, "POST" in wrong.headers["Allow"]) == (405, True)
    assert scripted.get("/static/nothing.js").json()["code"] == "not_found"


def test_each_request_is_one_line_and_one_count_without_its_text():
    with serve(app=APP) as server:
        server.get("/api/generate?prompt=private")
        server.post("/v1/completions", {"prompt": "private", "private": 1})
        server.post("/api/generate", {"private": "private"})
        requests.request("PRIVATE", f"{server.url}/private%0Aforged")
        with connect(server) as connection:
            connection.sendall(b"GET /api/generate?prompt=private words HTTP/1.1\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.1 400"
        eventually(lambda: server.log.count(" seconds=") == 4)

        assert sorted(re.sub(r"\d+\.\d+", "T", line) for line in re.findall(r"INFO\] (.* seconds=.*)", server.log)) == [
            "- - 404 not_found seconds=T",
            "GET /api/generate 200 done seconds=T wait=T prompt=7 tokens=7 passes=8",
            "POST /api/generate 400 invalid_request seconds=T",
            "POST /v1/completions 200 done seconds=T wait=T prompt=7 tokens=7 passes=8",
        ]
        assert "private" not in (server.log + server.get("/metrics").text).lower()
        assert server.metric("lfm2_requests_total", outcome="done") == 2
        assert (server.metric("lfm2_passes_total"), server.metric("lfm2_completion_tokens_total")) == (16, 14)
        assert server.metric("lfm2_wait_seconds_count") == server.metric("lfm2_first_reveal_seconds_count") == 2
        assert "lfm2_cpu_throttled_seconds_total" in server.get("/metrics").text


def test_a_name_that_only_leads_to_loopback_is_refused(scripted, guarded):
    def status(server, host, path="/api/generate?prompt=hi", **headers):
        host = host.replace("PORT", str(server.port))
        return requests.get(server.url + path, headers={"Host": host, "Origin": f"http://{host}"} | headers).status_code

    forged = {"X-Forwarded-For": "127.0.0.1", "X-Requested-With": "page"}
    for host in ("rebind.example:PORT", "localhost.rebind.example:PORT", "127.0.0.1.example:PORT"):
        assert {status(scripted, host), status(scripted, host, **forged), status(scripted, host, "/metrics")} == {403}
    for host in ("localhost:PORT", "[::1]:PORT", "host.docker.internal:PORT", "proxy.example", "proxy.example:8443"):
        assert status(scripted, host) == 200
    assert status(guarded, "rebind.example:PORT", Authorization=f"Bearer {KEY}") == 200


def test_a_server_on_every_address_answers_to_any_name(app_of, toy_engine):
    listening = {"SERVER_NAME": "0.0.0.0", "SERVER_PORT": "7860", "HTTP_HOST": "box.example:7860"}
    assert app_of(toy_engine).test_client().get("/v1/models", environ_overrides=listening).status_code == 200


def test_a_prompt_of_the_stated_length_is_served(app_of, causal_engine):
    client = app_of(replace(causal_engine, planner=replace(causal_engine.planner, max_prompt_tokens=50))).test_client()
    length = client.get("/v1/models").json["data"][0]["max_model_len"]
    statuses = [
        client.post("/v1/completions", json={"prompt": [300] * size, "max_tokens": 1}) for size in (length - 1, length)
    ]
    assert [reply.status_code for reply in statuses] == [200, 400]


def test_planning_counts_against_the_allowance_and_ends_when_the_caller_leaves(app_of, toy_engine, monkeypatch):
    def held(asked, planner):
        for plan in each_plan(asked, planner):
            planned.append(plan)
            assert may_go_on.wait(30)
            yield plan

    each_plan, planned, may_go_on, gone = Classification.each_plan, [], threading.Event(), threading.Event()
    monkeypatch.setattr(Classification, "each_plan", held)
    app, body = app_of(toy_engine, per_address=1), {"labels": ["a", "b"], "texts": ["Rome"] * 64}
    with ThreadPoolExecutor(1) as pool:
        watched = {"asgi.scope": {"client_gone": gone}}
        first = pool.submit(app.test_client().post, "/api/classify", json=body, environ_overrides=watched)
        eventually(lambda: planned)
        assert "lfm2_open_requests 1.0" in app.test_client().get("/metrics").text
        assert app.test_client().post("/api/generate", json={"prompt": "Hi"}).status_code == 429
        gone.set()
        may_go_on.set()
        assert (first.result().status_code, len(planned)) == (499, 1)
