"""`/v1/systemone`, through the protocol's own client."""

import pytest
from typesafe_sdk import Choice, Noul, Score, TypeSafeClient

from lfm2_diffusion import load
from lfm2_diffusion.tasks.decide import Questionnaire

STATE = "I was charged twice."
QUESTIONS = {
    "angry": {"type": "noul", "instructions": "Is the writer angry?"},
    "team": {"type": "choice", "instructions": "Which team?", "criteria": {"billing": "charges", "shipping": None}},
    "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": ["low", "medium", "high"]},
}


@pytest.fixture(params=["toy_server", "causal_server"])
def server(request):
    return request.getfixturevalue(request.param)


def decided(server, questions=QUESTIONS, **fields):
    return server.post("/v1/systemone", {"state": STATE, "questions": questions, **fields})


def test_the_client_reads_each_type_of_answer(server):
    kinds = {"noul": Noul, "choice": Choice, "score": Score}
    questions = {name: kinds[one["type"]](**{k: one[k] for k in one if k != "type"}) for name, one in QUESTIONS.items()}
    with TypeSafeClient(base_url=server.url, api_key="none") as client:
        answers = client.system_one(state={"ticket": STATE}, questions=questions).answers
    team, urgency = answers["team"], answers["urgency"]
    assert 0 < answers["angry"].noul < 1
    assert team.confidence == team.probabilities[team.choice] == max(team.probabilities.values())
    assert sum(team.probabilities.values()) == pytest.approx(1)
    assert urgency.score == pytest.approx(sum(int(level) * share for level, share in urgency.probabilities.items()))


def test_neither_company_nor_order_changes_an_answer(server):
    together = decided(server).json()["answers"]
    assert decided(server, dict(reversed(QUESTIONS.items()))).json()["answers"] == together
    [(name, alone)] = decided(server, ask=["team"]).json()["answers"].items()
    assert (name, alone["probabilities"]) == ("team", pytest.approx(together["team"]["probabilities"], abs=0.02))


def test_instructions_and_earlier_answers_are_read(server):
    plain = decided(server).json()["answers"]["urgency"]
    later = QUESTIONS | {"urgency": QUESTIONS["urgency"] | {"depends_on": ["team"]}}
    answers = decided(server, later, ask=["urgency"]).json()["answers"]
    assert [*answers] == ["team", "urgency"] and answers["urgency"] != plain
    assert decided(server, instructions="We sell shoes.").json()["answers"]["urgency"] != plain


def test_a_question_is_asked_only_if_its_condition_holds(server):
    chosen = decided(server).json()["answers"]["team"]["choice"]
    gated = {team: QUESTIONS["angry"] | {"ask_if": {"team": [team]}} for team in ("billing", "shipping")}
    reply = decided(server, QUESTIONS | gated).json()
    [skipped] = gated.keys() - {chosen}
    assert reply["answers"][chosen] and reply["answers"][skipped] is None
    assert reply["diagnostics"]["skipped"] == [skipped]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"think": 64}, "think is not supported"),
        ({"images": ["x"]}, "images is not supported"),
        ({"ask": ["nobody"]}, "no question 'nobody'"),
        ({"questions": {"a": QUESTIONS["angry"] | {"depends_on": ["a"]}}}, "depend on each other"),
        ({"questions": {"a": QUESTIONS["team"] | {"criteria": {"one": None}}}}, "from 2 to 256 criteria"),
        ({"questions": QUESTIONS | {"a": QUESTIONS["angry"] | {"ask_if": {"team": ["x"]}}}}, "are billing, shipping"),
        ({"state": "word " * 9000}, "state: "),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(toy_server, fields, cause):
    reply = decided(toy_server, **fields)
    assert reply.status_code == 422 and cause in reply.text


def test_the_state_is_read_once_for_all_the_questions(causal_engine):
    def passes(count):
        questions = {f"q{at}": {"type": "noul", "instructions": f"Is it {at}?"} for at in range(count)}
        plans = [Questionnaire(state=state, questions=questions).plan(causal_engine.planner) for state in "ab"]
        return [next(causal_engine.finish_all([plan])).step for plan in plans][1]

    assert passes(10) == passes(1)


def test_an_encoder_without_a_chat_format_decides_too(encoder_folder):
    assert [*load(encoder_folder, threads=1).decide(STATE, QUESTIONS)] == [*QUESTIONS]
