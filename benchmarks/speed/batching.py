"""Several clients at once on a trained model: fairness, reuse, and that company changes no answer."""

import secrets
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import prompts
from benchmarks.speed.modes import CLIENTS, ours
from benchmarks.subject import Subject
from lfm2_diffusion.engine.timing import Figures

STORY, SHORT = "Write a long story about a harbour.", "What is the capital of Japan?"
LONG_PROMPT_TOKENS = 4000


def measure_fairness(subject: Subject) -> Figures:
    """The seconds of a short question, by what is under way beside it."""
    server = subject.server
    length = min(LONG_PROMPT_TOKENS, subject.engine.planner.max_model_len - 64)
    others = {
        "Nothing": None,
        "A long answer": {"prompt": STORY, "max_tokens": 1024, "mode": "ar"},
        f"A prompt of {length:,} tokens": {"prompt": subject.request(length).prompt, "max_tokens": 8},
    }

    def beside(other: dict[str, object] | None, steps: int) -> float:
        body = (other or {"prompt": SHORT, "max_tokens": 1}) | {"cache_salt": secrets.token_hex(), "delta": True}
        with server.post("/api/generate", body, stream=True) as response:
            lines = response.iter_lines(chunk_size=None)
            for _ in zip(range(steps), lines, strict=False):
                pass
            start = time.perf_counter()
            ours(subject, SHORT)
            return time.perf_counter() - start

    # The question comes ever later: a prompt's last tokens cost more than its first.
    rounds = [
        {name: beside(other, 3 + 3 * turn) for name, other in others.items()} for turn in range(subject.long_rounds)
    ]
    return {name: [one[name] for one in rounds] for name in others}


def fairness_table(figures: Figures) -> list[list[str]]:
    alone = statistics.median(figures["Nothing"])
    rows = [["A short question beside", "Seconds", "Against alone", "At worst"]]
    for name, times in figures.items():
        usual = statistics.median(times)
        rows.append([name, f"{usual:.2f}", f"{usual / alone:.2f}x", f"{max(times) / alone:.2f}x"])
    return rows


def measure_reuse(subject: Subject) -> Figures:
    """Second turns, after every chat has had its first."""
    texts = [edit.partition("\n\n")[2] for edit in prompts.edits()[::2]]
    openings = [SHORT, *(" ".join(texts[count : 2 * count]) + " Summarise that." for count in (1, 4, 12))]
    chats = [[{"role": "user", "content": opening}] for opening in openings]
    turns = []
    for follow_up in ("Say more.", None):
        turns.append([subject.server.generate(messages=chat, max_tokens=32)[-1] for chat in chats])
        for chat, done in zip(chats, turns[-1], strict=True):
            chat += [{"role": "assistant", "content": done["text"]}, {"role": "user", "content": follow_up}]
    return {"turns": [[done["usage"] for done in chat] for chat in zip(*turns, strict=True)]}


def reuse_table(figures: Figures) -> list[list[str]]:
    rows = [["First prompt, tokens", "First answer", "Second prompt", "Reused"]]
    for first, second in figures["turns"]:
        counts = (first["prompt_tokens"], first["completion_tokens"], second["prompt_tokens"], second["cached_tokens"])
        rows.append(list(map(str, counts)))
    return rows


def measure_company(subject: Subject) -> Figures:
    """Sampled answers in every mode, alone and then all at once: by mode, whether text and logprobs are the same."""
    modes = subject.engine.config.scheme.modes
    cases = [(mode, prompt) for prompt in prompts.open_questions()[:CLIENTS] for mode in modes]

    def answer(case: tuple[str, str]) -> object:
        sampling = {"temperature": 0.8, "seed": 1, "logprobs": True, "top_logprobs": 3, "max_tokens": 32}
        body = {"mode": case[0], "messages": [{"role": "user", "content": case[1]}], **sampling}
        return subject.server.post("/v1/chat/completions", body).json()["choices"]

    alone = list(map(answer, cases))
    with ThreadPoolExecutor(len(cases)) as pool:
        same = [one == other for one, other in zip(alone, pool.map(answer, cases), strict=True)]
    return {mode: same[place :: len(modes)] for place, mode in enumerate(modes)}


def company_table(figures: Figures) -> list[list[str]]:
    rows = [[f"`{mode}`", f"{sum(same)} of {len(same)}"] for mode, same in figures.items()]
    return [["Mode", "Text and logprobs as when alone"], *rows]
