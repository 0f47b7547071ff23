"""A trained model with and without speculation, beside llama.cpp: through their servers, alone and in a crowd."""

import random
import secrets
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from benchmarks import prompts
from benchmarks.peers import llama_cpp
from benchmarks.speed.serving import last_line
from benchmarks.subject import Subject
from lfm2_diffusion.engine.timing import Figures, medians
from lfm2_diffusion.request.request import Request

OURS = ("ar", "speculative")
CLIENTS = 8
CROWDS = (2, 4, CLIENTS)
ANSWERS_A_CLIENT = 2
CHAT, LONG, EDITS = "Chat", "Prompts of 500 words", "Edits"

Contender = Callable[[str], Figures]  # from a prompt to the answer's `tokens`, `passes` and `text`


def ours(subject: Subject, prompt: str, **fields: object) -> Figures:
    """Streamed and greedy, as the peer is. With a salt of its own, it reads the whole prompt."""
    usual = {"prompt": prompt, "max_tokens": prompts.MAX_TOKENS, "delta": True, "cache_salt": secrets.token_hex()}
    done = last_line(subject.server, Request.model_validate(usual | {"temperature": 0} | fields))
    return {"tokens": done["usage"]["completion_tokens"], "passes": done["usage"]["passes"], "text": done["text"]}


def peer(subject: Subject, url: str, prompt: str) -> Figures:
    return llama_cpp.ask(url, subject.engine.plan(Request(prompt=prompt)).prompt.ids, prompts.MAX_TOKENS)


def measure(subject: Subject, only_chat: bool = False) -> Figures:
    """The costlier kinds get a quarter as many prompts as chat. Only the largest crowd has llama.cpp in it."""

    def contenders(*settings: llama_cpp.Setting) -> dict[str, Contender]:
        urls = {str(one): subject.llama_cpp(one) for one in settings if subject.llama_server}
        of_peer = {name: partial(peer, subject, url) for name, url in urls.items()}
        return {**of_peer, **{mode: partial(ours, subject, mode=mode) for mode in OURS}}

    chats = prompts.chats(subject.data) if subject.data else prompts.open_questions()
    count = min(subject.prompts or len(chats), len(chats))
    kinds = {CHAT: prompts.spread(chats, count)}
    if subject.data:
        kinds[LONG] = prompts.spread(prompts.long_prompts(subject.data), -(-count // 4))
    kinds[EDITS] = prompts.spread(prompts.edits(), -(-count // 4))
    alone = contenders(*(llama_cpp.Setting(one, drafts) for one in llama_cpp.WEIGHTS for drafts in (False, True)))
    answers = {kind: race(alone, asked) for kind, asked in kinds.items() if kind == CHAT or not only_chat}

    for clients in () if only_chat else CROWDS:
        settings = [llama_cpp.Setting(one, clients=clients) for one in llama_cpp.WEIGHTS if clients == CLIENTS]
        crowds = {name: partial(together, one, clients) for name, one in contenders(*settings).items()}
        asked = [random.Random(turn).sample(chats, ANSWERS_A_CLIENT * clients) for turn in range(subject.long_rounds)]
        answers[f"{clients} clients"] = race(crowds, asked, warm_up=["Say hello."])
    return {"subject": str(subject), "answers": answers}


def together(contender: Contender, clients: int, asked: Sequence[str]) -> Figures:
    """Each client takes the next prompt once it has its answer."""
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(contender, asked))
    texts = [answer["text"] for answer in answers]
    return {"tokens": total(answers, "tokens"), "passes": total(answers, "passes"), "text": texts}


def race(
    contenders: Mapping[str, Callable[[Any], Figures]], asked: Sequence[object], warm_up: object = "Say hello."
) -> dict[str, list[Figures]]:
    """By contender, each prompt's answer with its `seconds`. They take turns on each prompt."""
    answers: dict[str, list[Figures]] = {name: [] for name in contenders}

    def answer(name: str, prompt: object) -> None:
        answers[name].append(contenders[name](prompt))

    for contender in contenders.values():
        contender(warm_up)
    for turn, prompt in enumerate(asked):
        for name, seconds in medians({name: partial(answer, name, prompt) for name in contenders}, 1, turn).items():
            answers[name][-1]["seconds"] = seconds
    return answers


def total(answers: Sequence[Figures], name: str) -> float:
    return sum(answer[name] for answer in answers)


def rate(*answers: Figures) -> float:
    return total(answers, "tokens") / total(answers, "seconds")


def best_peer(by_name: Figures) -> float | None:
    return max((rate(*answers) for name, answers in by_name.items() if name not in OURS), default=None)


def table(figures: Figures) -> list[list[str]]:
    speeds = ["Tokens a second", "Against `ar`", "At worst", "Against the best llama.cpp"]
    rows = [["Prompts", "Contender", "Tokens", "Tokens a pass", *speeds, "Text of `ar`"]]
    for kind, by_name in figures["answers"].items():
        plain, best = by_name["ar"], best_peer(by_name)
        for name, answers in by_name.items():
            pairs, tokens = list(zip(answers, plain, strict=True)), total(answers, "tokens")
            worst = min((rate(one) / rate(base) for one, base in pairs if base["tokens"]), default=1.0)
            row = [kind, name, str(tokens), f"{tokens / total(answers, 'passes'):.2f}", f"{rate(*answers):.1f}"]
            row += [f"{rate(*answers) / rate(*plain):.2f}x", f"{worst:.2f}x"]
            row += [f"{rate(*answers) / best:.2f}x" if best else ""]
            rows.append([*row, f"{sum(one['text'] == base['text'] for one, base in pairs)} of {len(pairs)}"])
    return rows
