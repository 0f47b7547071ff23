"""What each source of drafts brings to speculation."""

import secrets
from functools import partial
from unittest.mock import patch

from benchmarks import prompts
from benchmarks.modes import race, rate, total
from benchmarks.subject import Subject
from lfm2_diffusion.decoding.speculative.ngram import NgramProposer
from lfm2_diffusion.engine.timing import Figures
from lfm2_diffusion.tasks.request import Request

# By name: the request's fields, and whether drafts are looked up. A block of one has no room for a mask.
LEVERS: dict[str, tuple[dict[str, object], bool]] = {
    "`ar`": ({"mode": "ar"}, False),
    "Lookup alone": ({"mode": "speculative", "block_size": 1}, True),
    "Guesses alone": ({"mode": "speculative"}, False),
    "Lookup and guesses: `speculative`": ({"mode": "speculative"}, True),
}


def measure(subject: Subject) -> Figures:
    def answer(fields: dict[str, object], looks_up: bool, prompt: str) -> Figures:
        usual = {"prompt": prompt, "max_tokens": prompts.MAX_TOKENS, "cache_salt": secrets.token_hex()}
        with patch.object(NgramProposer, "propose", NgramProposer.propose if looks_up else lambda *_: {}):
            last = subject.engine.answer(Request.model_validate(usual | fields))
        return {"tokens": last.completion_tokens, "passes": last.step}

    asked = prompts.open_questions()[: subject.prompts]
    return race({name: partial(answer, *lever) for name, lever in LEVERS.items()}, asked)


def table(figures: Figures) -> list[list[str]]:
    rows = [["", "Tokens a pass", "Against `ar`"]]
    for name, answers in figures.items():
        per_pass, gain = total(answers, "tokens") / total(answers, "passes"), rate(*answers) / rate(*figures["`ar`"])
        rows.append([name, f"{per_pass:.2f}", f"{gain:.2f}x"])
    return rows
