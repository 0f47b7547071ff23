"""Several clients at once on a trained model: throughput, fairness, reuse, and that company changes no answer."""

import secrets
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import llama_cpp, prompts
from benchmarks.modes import Contender, ours, peer
from benchmarks.subject import Subject
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.engine.timing import Figures, medians

CLIENTS = 8
PLACES = ("a harbour", "a desert", "an orchard", "a library", "a glacier", "a market", "a railway", "an island")
STORIES = [f"Write a long story about {place}." for place in PLACES]
SHORT = "What is the capital of Japan?"
LONG_PROMPT_TOKENS = 4000
BARE_PASSES, BARE_POSITION = 32, 96  # about the middle of a story
ONE, MANY, BARE = "1 client", f"{CLIENTS} clients", f"Bare passes of {CLIENTS} rows"
PROMPTS = f"{MANY}, once their prompts are read"


def measure_throughput(subject: Subject) -> Figures:
    """Tokens a second, prompts included."""
    backend, tokens = subject.engine.backend, {}
    row = Pass([500], BARE_POSITION, [BARE_POSITION + 1], [0])
    batch = [(backend.new_cache(BARE_POSITION + 1), row) for _ in range(CLIENTS)]

    def together(name: str, contender: Contender, stories: Sequence[str]) -> None:
        with ThreadPoolExecutor(len(stories)) as pool:
            tokens[name] = sum(answer["tokens"] for answer in pool.map(contender, stories))

    def bare() -> None:
        tokens[BARE] = sum(len(backend.run(batch)) for _ in range(BARE_PASSES))

    plain = partial(ours, subject, mode="ar")
    crowds = {ONE: (plain, STORIES[:1]), MANY: (plain, STORIES)}
    crowds[f"{MANY}, `speculative`"] = (partial(ours, subject, mode="speculative"), STORIES)
    if subject.llama_server:
        crowds[f"{MANY}, {llama_cpp.NAME}"] = (partial(peer, subject, subject.llama_cpp(CLIENTS)), STORIES)
    for contender, _ in crowds.values():
        contender(SHORT)
    calls = {name: partial(together, name, *crowd) for name, crowd in crowds.items()} | {BARE: bare}
    calls[PROMPTS] = partial(together, PROMPTS, partial(plain, max_tokens=1), STORIES)
    seconds = medians(calls, subject.long_rounds)
    tokens[PROMPTS], seconds[PROMPTS] = tokens[MANY] - tokens[PROMPTS], seconds[MANY] - seconds[PROMPTS]
    return {name: tokens[name] / seconds[name] for name in calls}


def throughput_table(rates: Figures) -> list[list[str]]:
    rows = [[name, f"{rate:.1f}", f"{rates[MANY] / rate:.2f}x"] for name, rate in rates.items()]
    return [["", "Tokens a second", f"{MANY} of `ar` against it"], *rows]


def measure_fairness(subject: Subject) -> Figures:
    """The seconds of a short question, by what is under way beside it."""
    server = subject.server
    length = min(LONG_PROMPT_TOKENS, subject.engine.planner.max_model_len - 64)
    others = {
        "Nothing": None,
        "A long answer": {"prompt": STORIES[0], "max_tokens": 1024, "mode": "ar"},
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
