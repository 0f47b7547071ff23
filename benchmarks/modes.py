"""A trained model with and without speculation, beside llama.cpp: through their servers, one request at a time."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from benchmarks import llama_cpp, prompts
from benchmarks.serving import last_line
from benchmarks.subject import Subject
from lfm2_diffusion.engine.timing import Figures, medians
from lfm2_diffusion.tasks.request import Request

Contender = Callable[[str], Figures]  # from a prompt to the answer's `tokens`, `passes` and `text`


def ours(subject: Subject, prompt: str, **fields: object) -> Figures:
    """Streamed. With a salt of its own, it reads the whole prompt."""
    usual = {"prompt": prompt, "max_tokens": prompts.MAX_TOKENS, "delta": True, "cache_salt": secrets.token_hex()}
    done = last_line(subject.server, Request.model_validate(usual | fields))
    return {"tokens": done["usage"]["completion_tokens"], "passes": done["usage"]["passes"], "text": done["text"]}


def peer(subject: Subject, url: str, prompt: str) -> Figures:
    return llama_cpp.ask(url, subject.engine.plan(Request(prompt=prompt)).prompt.ids, prompts.MAX_TOKENS)


def measure(subject: Subject) -> Figures:
    contenders: dict[str, Contender] = {}
    if subject.llama_server:
        contenders[llama_cpp.NAME] = partial(peer, subject, subject.llama_cpp(clients=1))
    contenders |= {mode: partial(ours, subject, mode=mode) for mode in ("ar", "speculative")}
    kinds = {"Open questions": prompts.open_questions(), "Edits": prompts.edits()}
    answers = {kind: race(contenders, asked[: subject.prompts]) for kind, asked in kinds.items()}
    return {"subject": str(subject), "answers": answers}


def race(contenders: Mapping[str, Contender], asked: Sequence[str]) -> dict[str, list[Figures]]:
    """By contender, each prompt's answer with its `seconds`. They take turns on each prompt."""
    answers: dict[str, list[Figures]] = {name: [] for name in contenders}

    def answer(name: str, prompt: str) -> None:
        answers[name].append(contenders[name](prompt))

    for contender in contenders.values():
        contender("Say hello.")
    for turn, prompt in enumerate(asked):
        for name, seconds in medians({name: partial(answer, name, prompt) for name in contenders}, 1, turn).items():
            answers[name][-1]["seconds"] = seconds
    return answers


def total(answers: Sequence[Figures], name: str) -> float:
    return sum(answer[name] for answer in answers)


def rate(*answers: Figures) -> float:
    return total(answers, "tokens") / total(answers, "seconds")


def table(figures: Figures) -> list[list[str]]:
    speeds = ["Tokens a second", "Against `ar`", "Worst prompt", "Against llama.cpp"]
    rows = [["Prompts", "Mode", "Tokens", "Tokens a pass", *speeds, "Text of `ar`"]]
    for kind, by_name in figures["answers"].items():
        plain, other = by_name["ar"], by_name.get(llama_cpp.NAME)
        for name, answers in by_name.items():
            pairs, tokens = list(zip(answers, plain, strict=True)), total(answers, "tokens")
            worst = min((rate(one) / rate(base) for one, base in pairs if base["tokens"]), default=1.0)
            row = [kind, name, str(tokens), f"{tokens / total(answers, 'passes'):.2f}", f"{rate(*answers):.1f}"]
            row += [f"{rate(*answers) / rate(*plain):.2f}x", f"{worst:.2f}x"]
            row += [f"{rate(*answers) / rate(*other):.2f}x" if other else ""]
            rows.append([*row, f"{sum(one['text'] == base['text'] for one, base in pairs)} of {len(pairs)}"])
    return rows
