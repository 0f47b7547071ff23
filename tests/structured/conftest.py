import pytest

WAYS = {
    "bidirectional": {},
    "blocks": {"tolerance": 0},
    "verified": {"tolerance": 0.3},
    "ar": {"mode": "ar"},
    "speculative": {"mode": "speculative"},
}


@pytest.fixture(scope="session", params=WAYS)
def way(request, toy_engine, causal_engine):
    """An engine, and the fields that pick one of its decoders."""
    return toy_engine if request.param == "bidirectional" else causal_engine, WAYS[request.param]


@pytest.fixture(scope="session", params=["toy_engine", "causal_engine"])
def engine(request):
    return request.getfixturevalue(request.param)
