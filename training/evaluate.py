"""Score an adapter on held-out prompts with the server's own decoders: greedy, with every pass counted."""

import argparse
import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import load_file

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.backends.passes import Pass, Sampling
from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.loading import Loader
from lfm2_diffusion.models.causal import read_smol
from lfm2_diffusion.models.source import Source
from lfm2_diffusion.settings import Settings
from lfm2_diffusion.tasks.request import Request
from lfm2_diffusion.text.chat import Message
from lfm2_diffusion.text.tokenizer import Tokenizer
from training.device import GPU

SLIP = 0.01  # of the best token's probability


@dataclass(frozen=True)
class Written:
    text: str
    ids: list[int]  # with the end, if it came
    passes: int
    loss: float  # the base model's cross-entropy, summed
    slips: int


def doubled_words(text: str) -> int:
    return len(re.findall(r"\b([a-z]+) +(?=\1\b)", text, re.IGNORECASE))


def judge(backend: Backend, prompt: Sequence[int], ids: Sequence[int]) -> tuple[float, int]:
    """The base model's cross-entropy on an answer, and how many of its tokens are slips."""
    text = [*prompt, *ids[:-1]]
    sampling = Sampling(top_logprobs=1, scored_ids=ids)
    pass_ = Pass(text, 0, range(1, len(text) + 1), range(len(prompt) - 1, len(text)), sampling)
    cache = backend.new_cache(len(text))
    [choices] = backend.run([(cache, pass_)])
    backend.drop_cache(cache)
    assert isinstance(choices, list)
    slips = sum(choice.logprob - choice.alternatives[0][1] < math.log(SLIP) for choice in choices)
    return -sum(choice.logprob for choice in choices), slips


def write_all(engine: Engine, plans: Sequence[Plan]) -> list[Written]:
    """As many at a time as the engine takes."""
    waiting, places = list(enumerate(plans))[::-1], {}
    written: dict[int, Written] = {}
    while len(written) < len(plans):
        while waiting and (opened := engine.batcher.open(waiting[-1][1])):
            places[opened] = waiting.pop()[0]
        for answer, frame in engine.batcher.step():
            if isinstance(frame, Exception):
                raise frame
            if frame.finish_reason:
                ids = [token for token in frame.ids[: frame.completion_tokens + 1] if token is not None]
                verdict = judge(engine.backend, answer.plan.prompt.ids, ids)
                written[places[answer]] = Written(frame.text, ids, frame.step, *verdict)
    return [written[place] for place in range(len(plans))]


def unseen(prompts: list[str], chats: Path, tokenizer: Tokenizer) -> list[str]:
    text = "\n".join(map(tokenizer.decode, load_file(chats)["tokens"].tolist())).lower()
    return [prompt for prompt in prompts if prompt.lower() not in text]


def table_row(setting: str, answers: Sequence[Written]) -> str:
    tokens, passes = sum(len(one.ids) for one in answers), sum(one.passes for one in answers)
    doubled, slipped = sum(doubled_words(one.text) for one in answers), sum(one.slips > 0 for one in answers)
    loss = sum(one.loss for one in answers) / tokens
    return f"| {setting} | {tokens} | {tokens / passes:.2f} | {slipped} | {doubled} | {loss:.2f} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", type=Path, help="the base model's folder")
    parser.add_argument("adapter", type=Path, help="the adapter's folder")
    parser.add_argument("--prompts", type=Path, default=Path(__file__).with_name("held_out.txt"), help="one a line")
    parser.add_argument("--chats", type=Path, help="training chats: prompts that occur in them are left out")
    parser.add_argument(
        "--settings",
        nargs="+",
        default=["mode=ar", "mode=speculative", "mode=diffusion"],
        help="each a request's fields, such as mode=diffusion,block_size=16",
    )
    parser.add_argument("--backend", default="cuda" if GPU else "int8", help="as the server's")
    parser.add_argument("--length", type=int, default=128, help="the most tokens in an answer")
    parser.add_argument("--history", type=int, default=0, help="earlier turns, made of other prompts and their answers")
    parser.add_argument("--answers", type=Path, help="a JSON file for every answer's text, tokens and passes")
    args = parser.parse_args(argv)

    with TemporaryDirectory() as cache_dir:  # the server's own int8 weights stay as they are
        settings = Settings.read({"backend": args.backend, "cache_dir": cache_dir, "max_answers": 64})
        engine = Loader(settings, lambda _: None).engine(read_smol(Source(args.model, "smol"), args.adapter))
    prompts = [line for line in args.prompts.read_text().splitlines() if line.strip()]
    if args.chats:
        prompts = unseen(prompts, args.chats, engine.tokenizer)

    def answer(chats: list[list[Message]], setting: str) -> list[Written]:
        fields = {"max_tokens": args.length} | dict(field.split("=") for field in setting.split(","))
        return write_all(engine, [engine.plan(Request.model_validate(fields | {"messages": chat})) for chat in chats])

    chats = [[Message(role="user", content=prompt)] for prompt in prompts]
    if args.history:
        replies = [Message(role="assistant", content=one.text) for one in answer(chats, "mode=ar")]
        chats = [
            [turn for back in range(args.history, 0, -1) for turn in (*chats[row - back], replies[row - back])] + chat
            for row, chat in enumerate(chats)
        ]

    print(f"{len(prompts)} prompts\n")
    print(
        "| Setting | Tokens | Tokens a pass | Answers with a slip | Doubled words | Base loss |\n|---"
        + "|--:" * 5
        + "|"
    )
    record = {}
    for setting in args.settings:
        answers = answer(chats, setting)
        print(table_row(setting, answers), flush=True)
        record[setting] = [{"prompt": prompt} | asdict(one) for prompt, one in zip(prompts, answers, strict=True)]
    if args.answers:
        args.answers.write_text(json.dumps(record))


if __name__ == "__main__":
    main()
