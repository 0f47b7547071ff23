"""How much denoising there is to see in an answer's frames, what it costs, and how clean the text is."""

import secrets
from collections.abc import Iterable
from functools import partial
from itertools import pairwise

from benchmarks import prompts
from benchmarks.accuracy.judge import doubled_words, judge
from benchmarks.speed.modes import race, rate, total
from benchmarks.subject import Subject
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.engine.timing import Figures
from lfm2_diffusion.request.request import Request

SETTINGS: dict[str, dict[str, object]] = {
    "ar": {"mode": "ar"},
    "default": {},
    "careful": {"threshold": 1, "tolerance": 1},
    "fast": {"block_size": 4},
    "half-steps": {"steps": prompts.MAX_TOKENS // 2},
    "random": {"order": "random", "seed": 0},
    "unverified": {"tolerance": 0},
}


def watch(frames: Iterable[Frame]) -> Figures:
    """A token is early if it is revealed right of a mask, and taken back if its slot later shows anything else."""
    ahead = taken_back = 0
    early: set[int] = set()
    for before, last in pairwise(frames):
        shown = {slot for slot, token in enumerate(last.ids) if token is not None}
        right_of_a_mask = {slot for slot in shown if None in last.ids[:slot]}
        changed = {slot for slot, (old, new) in enumerate(zip(before.ids, last.ids, strict=True)) if old != new}
        ahead += bool(right_of_a_mask)
        taken_back += sum(before.ids[slot] is not None for slot in changed)
        early = (early - changed) | (changed & right_of_a_mask)
    ids = [token for token in last.ids[: last.completion_tokens + 1] if token is not None]
    counts = {"ahead": ahead, "taken_back": taken_back, "early": sum(slot < last.completion_tokens for slot in early)}
    return counts | {"tokens": last.completion_tokens, "passes": last.step, "text": last.text, "ids": ids}


def measure(subject: Subject, settings: Iterable[str]) -> Figures:
    engine = subject.engine

    def answer(fields: dict[str, object], prompt: str) -> Figures:
        usual = {"mode": "diffusion", "max_tokens": prompts.MAX_TOKENS, "cache_salt": secrets.token_hex()}
        return watch(engine.generate(Request.model_validate(usual | fields | {"prompt": prompt})))

    asked = prompts.short_prompts(subject.data) if subject.data else prompts.open_questions()
    asked = prompts.spread(asked, subject.prompts or prompts.COUNT)
    figures = race({name: partial(answer, SETTINGS[name]) for name in ("ar", *settings)}, asked)
    exact = subject.checkpoint.unquantized(gpu=False)
    for answers in figures.values():
        for prompt, one in zip(asked, answers, strict=True):
            one["loss"], one["slips"] = judge(exact, engine.plan(Request(prompt=prompt)).prompt.ids, one["ids"])
    return figures


def table(figures: Figures) -> list[list[str]]:
    seen = ["Frames with a token right of a mask", "Tokens revealed there that stood", "Tokens taken back"]
    clean = ["Answers with a slip", "Doubled words", "Loss, nats a token"]
    rows = [["", *seen, *clean, "Tokens a pass", "Against `ar`"]]
    for name, answers in figures.items():
        tokens, passes = total(answers, "tokens"), total(answers, "passes")
        shares = (
            total(answers, "ahead") / passes,
            total(answers, "early") / tokens,
            total(answers, "taken_back") / tokens,
        )
        row = [name, *(f"{share:.1%}" for share in shares), str(sum(one["slips"] > 0 for one in answers))]
        row.append(str(sum(doubled_words(one["text"]) for one in answers)))
        row.append(f"{total(answers, 'loss') / sum(len(one['ids']) for one in answers):.2f}")
        rows.append([*row, f"{tokens / passes:.2f}", f"{rate(*answers) / rate(*figures['ar']):.2f}x"])
    return rows
