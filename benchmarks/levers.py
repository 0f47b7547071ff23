"""What each part of drafting and proofreading brings, and how clean the text is by the float32 model's judgement."""

import secrets
from functools import partial
from unittest.mock import patch

from benchmarks import prompts
from benchmarks.modes import race, rate, total
from benchmarks.subject import Subject
from lfm2_diffusion.decoding.lookup import Lookup
from lfm2_diffusion.decoding.request import Request
from lfm2_diffusion.engine.timing import Figures
from training.evaluate import doubled_words, judge

# By name: the request's fields, and whether drafts are looked up. A block of one has no room for a mask.
LEVERS: dict[str, tuple[dict[str, object], bool]] = {
    "`ar`": ({"mode": "ar"}, False),
    "Blocks, never corrected": ({"mode": "diffusion", "tolerance": 0}, False),
    "Lookup alone": ({"mode": "speculative", "block_size": 1}, True),
    "Guesses alone": ({"mode": "speculative"}, False),
    "Guesses and tolerance": ({"mode": "diffusion"}, False),
    "Lookup and guesses: `speculative`": ({"mode": "speculative"}, True),
    "All three: `diffusion`": ({"mode": "diffusion"}, True),
}


def measure(subject: Subject) -> Figures:
    engine = subject.engine

    def answer(fields: dict[str, object], looks_up: bool, prompt: str) -> Figures:
        usual = {"prompt": prompt, "max_tokens": prompts.MAX_TOKENS, "cache_salt": secrets.token_hex()}
        with patch.object(Lookup, "best", Lookup.best if looks_up else lambda *_: None):
            last = engine.answer(Request.model_validate(usual | fields))
        ids = [token for token in last.ids[: last.completion_tokens + 1] if token is not None]
        return {"tokens": last.completion_tokens, "passes": last.step, "text": last.text, "ids": ids}

    asked = prompts.open_questions()[: subject.prompts]
    figures = race({name: partial(answer, *lever) for name, lever in LEVERS.items()}, asked)
    exact, verdicts = subject.blueprint.unquantized(gpu=False), {}
    for answers in figures.values():
        for prompt, one in zip(asked, answers, strict=True):
            if (case := (prompt, *one["ids"])) not in verdicts:
                verdicts[case] = judge(exact, engine.plan(Request(prompt=prompt)).prompt_ids, one["ids"])
            one["loss"], one["slips"] = verdicts[case]
    return figures


def table(figures: Figures) -> list[list[str]]:
    rows = [["", "Tokens a pass", "Against `ar`", "Answers with a slip", "Doubled words", "Loss, nats a token"]]
    for name, answers in figures.items():
        tokens = total(answers, "tokens")
        row = [name, f"{tokens / total(answers, 'passes'):.2f}", f"{rate(*answers) / rate(*figures['`ar`']):.2f}x"]
        row += [str(sum(one["slips"] > 0 for one in answers)), str(sum(doubled_words(one["text"]) for one in answers))]
        rows.append([*row, f"{total(answers, 'loss') / sum(len(one['ids']) for one in answers):.2f}"])
    return rows
