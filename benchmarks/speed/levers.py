"""What each source of drafts brings to speculation."""

import secrets
from dataclasses import replace
from functools import partial

from benchmarks import prompts
from benchmarks.speed.modes import race, rate, total
from benchmarks.subject import Subject
from lfm2_diffusion.decoding.causal.scheme import Causal
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.timing import Figures
from lfm2_diffusion.request.request import Request


def measure(subject: Subject) -> Figures:
    def answer(engine: Engine, mode: str, prompt: str) -> Figures:
        fields = {"prompt": prompt, "mode": mode, "max_tokens": prompts.MAX_TOKENS, "cache_salt": secrets.token_hex()}
        last = engine.answer(Request.model_validate(fields))
        return {"tokens": last.completion_tokens, "passes": last.step}

    engine, whole = subject.engine, subject.engine.config.scheme
    assert isinstance(whole, Causal)
    schemes = {
        "Lookup alone": Causal(),
        "Lookup and counts": Causal(None, whole.draft_statistics),
        "Lookup and masks": Causal(whole.denoiser),
        "All three: `speculative`": whole,
    }
    contenders = {"`ar`": partial(answer, engine, "ar")}
    for name, scheme in schemes.items():
        planner = replace(engine.planner, config=replace(engine.config, scheme=scheme))
        contenders[name] = partial(answer, replace(engine, planner=planner), "speculative")
    asked = prompts.chats(subject.data) if subject.data else prompts.open_questions()
    return race(contenders, prompts.spread(asked, subject.prompts or prompts.COUNT))


def table(figures: Figures) -> list[list[str]]:
    rows = [["", "Tokens a pass", "Against `ar`"]]
    for name, answers in figures.items():
        per_pass, gain = total(answers, "tokens") / total(answers, "passes"), rate(*answers) / rate(*figures["`ar`"])
        rows.append([name, f"{per_pass:.2f}", f"{gain:.2f}x"])
    return rows
