"""Score an adapter on held-out prompts: greedy, in float32, with prompt, commit and check passes all counted."""

import argparse
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from training.batch_decoding import Batch, Decoder, autoregressive, diffusion, speculative
from training.chat_scripts import DEFAULT_SYSTEM, header, turn
from training.lora import load_lora
from training.network import load_network

MODES: dict[str, Callable[[list[int], int], Decoder]] = {
    "ar": autoregressive,
    **{f"speculative-{size}": partial(speculative, size=size) for size in (8, 16, 32)},
    **{
        f"diffusion-{size}-{steps}": partial(diffusion, size=size, steps=steps)
        for size in (8, 16, 32)
        for steps in (size, size // 2)
    },
}
SPARE_POSITIONS = 33  # the largest block may overhang the answer, and idle rows write past that


def doubled_words(text: str) -> int:
    return len(re.findall(r"\b([a-z]+) +(?=\1\b)", text, re.IGNORECASE))


def unseen(prompts: list[str], chats: Path, tokenizer: Tokenizer) -> list[str]:
    text = "\n".join(tokenizer.decode_batch(load_file(chats)["tokens"].tolist())).lower()
    return [prompt for prompt in prompts if prompt.lower() not in text]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", type=Path, help="the base model's folder")
    parser.add_argument("adapter", type=Path, help="the adapter's folder")
    parser.add_argument("--prompts", type=Path, default=Path(__file__).with_name("held_out.txt"), help="one a line")
    parser.add_argument("--chats", type=Path, help="training chats: prompts that occur in them are left out")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES), help="mode-block-steps")
    parser.add_argument("--length", type=int, default=128, help="the most tokens in an answer")
    parser.add_argument("--history", type=int, default=0, help="earlier turns, made of other prompts and their answers")
    parser.add_argument("--answers", type=Path, help="a JSON file for every answer's text, tokens and passes")
    args = parser.parse_args(argv)

    tokenizer = Tokenizer.from_file(str(args.model / "tokenizer.json"))
    network = load_network(args.model, torch.float32)
    lora = load_lora(network, args.adapter)
    prompts = [line for line in args.prompts.read_text().splitlines() if line.strip()]
    if args.chats:
        prompts = unseen(prompts, args.chats, tokenizer)

    def start(histories: list[str]) -> Batch:
        texts = [
            turn("system", DEFAULT_SYSTEM) + history + turn("user", prompt) + header("assistant")
            for history, prompt in zip(histories, prompts, strict=True)
        ]
        return Batch(network, lora, [tokenizer.encode(text).ids for text in texts], args.length + SPARE_POSITIONS)

    batch = start([""] * len(prompts))
    if args.history:
        turns = [
            turn("user", prompt) + turn("assistant", tokenizer.decode(answer.tokens))
            for prompt, answer in zip(prompts, batch.decode(autoregressive, args.length), strict=True)
        ]
        batch = start(
            ["".join(turns[row - back] for back in range(args.history, 0, -1)) for row in range(len(prompts))]
        )

    print(f"{len(prompts)} prompts of {batch.lengths.float().mean():.0f} tokens on average\n")
    print("| Mode | Tokens | Tokens a pass | Tokens a round | Doubled words | Base loss |\n|---|--:|--:|--:|--:|--:|")
    record = {}
    for mode in args.modes:
        answers = batch.decode(MODES[mode], args.length)
        texts = [tokenizer.decode(answer.tokens) for answer in answers]
        tokens, passes = sum(len(answer.tokens) for answer in answers), sum(answer.passes for answer in answers)
        # A round is a draft and its check. The prompt pass and its one token belong to no round.
        rounds = (passes - len(answers)) / 2 if mode.startswith("speculative") else 0
        per_round = f"{(tokens - len(answers)) / rounds:.2f}" if rounds else ""
        doubled, loss = sum(map(doubled_words, texts)), batch.base_loss(answers)
        print(f"| {mode} | {tokens} | {tokens / passes:.2f} | {per_round} | {doubled} | {loss:.2f} |", flush=True)
        record[mode] = [
            {"prompt": prompt, "text": text, "tokens": answer.tokens, "passes": answer.passes}
            for prompt, text, answer in zip(prompts, texts, answers, strict=True)
        ]
    if args.answers:
        args.answers.write_text(json.dumps(record))


if __name__ == "__main__":
    main()
