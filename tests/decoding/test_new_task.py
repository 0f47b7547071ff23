"""A task that the package does not know needs no change to it."""

import math
from dataclasses import dataclass
from functools import partial

import pytest

from lfm2_diffusion import Request
from lfm2_diffusion.backends.passes import SampledToken
from lfm2_diffusion.decoding.plan import Task
from lfm2_diffusion.decoding.ranking import Listed, Question, rank
from lfm2_diffusion.request.prompt import Raw
from lfm2_diffusion.tasks.layout import Layout
from lfm2_diffusion.text.detokenizer import StoppingCriteria

PROMPT, TEXT = Raw("Where is Rome?"), "Rome is in Italy."


@dataclass(frozen=True)
class Dictate(Task):
    """Writes a given text, and returns its log-probability."""

    ids: tuple[int, ...]

    def run(self, scheme, canvas, traits):
        """The last pass comes after the answer has ended."""
        for slot, token in enumerate(self.ids):
            canvas.reveal(slot, SampledToken(token, 0.0))
        [ranking] = yield from rank(scheme.scorer(canvas.params), [Question(Listed((self.ids,)))])
        return ranking.whole[0].score


class Blank(Task):
    def run(self, scheme, canvas, traits):
        canvas.leave_unused(0)
        yield from ()
        return "no pass"


def test_a_task_may_need_no_pass(toy_engine):
    layout = Layout(task=Blank(), slots=(None,), stopping=StoppingCriteria())
    [last] = toy_engine.finish_all([toy_engine.plan(Request(), PROMPT, lambda _: layout)])
    assert (last.step, last.text, last.result) == (0, "", "no pass")


def lay_out(planning, text):
    ids = (*planning.tokenizer.encode(text), planning.config.closing_ids[0])
    return Layout(
        task=Dictate(ids),
        slots=(None,) * len(ids),
        stopping=StoppingCriteria(),
        scored_tokens=len(ids),
        settings={"dictated": True},
    )


@pytest.mark.parametrize("model", ["toy", "causal"])
def test_a_task_of_ones_own_runs_in_a_batch_and_its_result_is_in_the_last_frame(request, model):
    engine = request.getfixturevalue(f"{model}_engine")
    plan, other = (engine.plan(Request(), PROMPT, partial(lay_out, text=text)) for text in (TEXT, "No."))
    choice = engine.plan(Request(structured_outputs={"choice": [TEXT, "No."]}), PROMPT)
    dictated, rival, chosen = engine.finish_all([plan, other, choice])
    assert dictated.ids == plan.task.ids and dictated.text.startswith(TEXT)
    assert dictated.result - rival.result == pytest.approx(
        math.log(chosen.scores[TEXT] / chosen.scores["No."]), abs=1e-3
    )
    assert plan.settings["dictated"]
