"""Requests that schemathesis makes up from our OpenAPI document. `FUZZ_EXAMPLES=2000` makes it a long run."""

import json
import os

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st

from lfm2_diffusion.engine.job import Job
from lfm2_diffusion.web.openapi import document
from tests.web.raw import user

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 25))
# Nearly every made-up body has some fault. A few of its fields on a sound one get past the checks, to the model.
SOUND = {
    "/api/generate": {"prompt": "Hi"},
    "/api/classify": {"question": "Which?", "labels": ["a", "b"], "texts": ["Hi"]},
    "/v1/chat/completions": {"messages": user("Hi")},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}
SHORT = {path: {"max_tokens": 12} for path in SOUND if path == "/api/generate" or path.startswith("/v1")}
MOST_PASSES_A_SLOT = 64  # a gap's search takes the most


@pytest.mark.parametrize("path", SOUND)
@pytest.mark.parametrize("model", ["toy_engine", "causal_engine"])
def test_no_request_gets_a_5xx_or_outlives_its_bound(request, app_of, monkeypatch, model, path):
    client, count = app_of(request.getfixturevalue(model)).test_client(), Job.count
    bodies = schemathesis.openapi.from_dict(document())[path]["POST"].as_strategy().map(lambda case: case.body)
    overdue, statuses = [], set()

    def count_within_bound(job, frame):
        if frame.step > MOST_PASSES_A_SLOT * len(frame.ids) + len(job.plans[0].prompt.ids):
            overdue.append(frame.step)
            job.release()
        count(job, frame)

    @settings(max_examples=EXAMPLES)
    @given(bodies, st.randoms(use_true_random=False))
    def send(body, rng):
        if path == "/api/classify":  # under full attention, each token of each label is a pass for each text
            body = {name: value[:2] if isinstance(value, list) else value for name, value in body.items()}
        some = dict(rng.sample(list(body.items()), min(len(body), 3)))
        for fields in (SHORT.get(path, {}) | body, SHORT.get(path, {}) | SOUND[path] | some):
            with client.post(path, data=json.dumps(fields)) as reply:
                assert reply.status_code in (200, 400) and '"code":"internal"' not in reply.text and not overdue
                statuses.add(reply.status_code)

    monkeypatch.setattr(Job, "count", count_within_bound)
    send()
    assert 200 in statuses
