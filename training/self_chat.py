"""Have the base model write both sides of many chats: the adapter's only training data."""

import argparse
import random
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor
from tqdm import tqdm

from training.chat_scripts import Scripts, Write
from training.device import DEVICE, DTYPE, GPU, compiled, graphed
from training.network import END, Layer, Network, Shape, attend, finish, load_network, logits, project, rotary, writable

SAMPLED_SHARE, SAMPLED_TEMPERATURE = 0.08, 0.6  # other answers are greedy, like the text a draft is checked against
QUESTION_ENDS = 0.9  # the chance that a question stops at the end of a sentence
LOGIT_RANGE = 4.0  # tokens further below the best one are never drawn


def sample(shape: Shape, x: Tensor, head: Layer, temperature: Tensor) -> Tensor:
    scores = writable(logits(shape, x[:, 0], head))
    scores = scores.masked_fill(scores < scores.amax(-1, keepdim=True) - LOGIT_RANGE, -1e9)
    gumbel = -(-torch.rand_like(scores).clamp(1e-9, 1 - 1e-7).log()).log()
    return (scores + temperature[:, None] * gumbel).argmax(-1)


def attend_so_far(queries: Tensor, keys: Tensor, values: Tensor, position: Tensor) -> Tensor:
    if GPU:
        from training.cached_attention import attend_cached  # Triton comes only with CUDA builds

        return attend_cached(queries, keys, values, position)
    return attend(queries, keys[:, :, : position + 1], values[:, :, : position + 1])


class Writer:
    """Follows a batch of scripts in step, one token a pass."""

    def __init__(self, network: Network, pieces: list[str], batch: int, length: int) -> None:
        self.network, shape = network, network.shape
        self.ends_sentence = torch.tensor([piece.endswith(("?", ".", "!")) for piece in pieces], device=DEVICE)
        self.cache = torch.zeros(
            len(network.layers), 2, batch, shape.kv_heads, length, shape.head_size, dtype=DTYPE, device=DEVICE
        )
        self.scripts = torch.zeros(batch, length, dtype=torch.long, device=DEVICE)
        self.tokens = torch.zeros_like(self.scripts)
        self.is_answer = torch.zeros_like(self.scripts, dtype=torch.bool)
        self.cursor = torch.zeros(batch, dtype=torch.long, device=DEVICE)  # each chat's place in its script
        self.temperature = torch.zeros(batch, device=DEVICE)
        self.position = torch.zeros(1, dtype=torch.long, device=DEVICE)
        self.project, self.finish, self.sample = compiled(project), compiled(finish), compiled(sample)
        self.advance = graphed(self._advance)

    def _advance(self) -> None:
        network, shape, position = self.network, self.network.shape, self.position
        last = self.tokens.index_select(1, position)
        x, angles = network.embedding[last].float(), rotary(shape, position)
        for layer, (keys, values) in zip(network.layers, self.cache, strict=True):
            queries, key, value = self.project(shape, x, layer, angles)
            keys.index_copy_(2, position, key)
            values.index_copy_(2, position, value)
            x = self.finish(shape, x, layer, attend_so_far(queries, keys, values, position))
        wanted = self.scripts.gather(1, self.cursor[:, None])[:, 0]
        answering, given = wanted == Write.ANSWER, wanted >= 0
        drawn = self.sample(shape, x, network.head, torch.where(answering, self.temperature, 1.0))
        may_end = (wanted == Write.QUESTION) & self.ends_sentence[last[:, 0]]
        drawn = drawn.masked_fill(may_end & (torch.rand_like(self.temperature) < QUESTION_ENDS), END)
        self.cursor += given | (drawn == END)
        position += 1
        self.tokens.index_copy_(1, position, torch.where(given, wanted, drawn)[:, None])
        self.is_answer.index_copy_(1, position, answering[:, None])

    def write(self, scripts: Tensor) -> tuple[Tensor, Tensor]:
        """The chats' tokens, and which of them the assistant wrote. Both are [batch, length]."""
        self.scripts.copy_(scripts)
        self.tokens.copy_(scripts)
        self.cursor.fill_(1)
        self.position.zero_()
        self.temperature.copy_((torch.rand_like(self.temperature) < SAMPLED_SHARE) * SAMPLED_TEMPERATURE)
        for _ in range(scripts.shape[1] - 1):
            self.advance()
        return self.tokens.to("cpu", torch.int32), self.is_answer.to("cpu", copy=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", type=Path, help="the base model's folder")
    parser.add_argument("chats", type=Path, help="the safetensors file to write")
    parser.add_argument("--rounds", type=int, default=18, help="batches to write")
    parser.add_argument("--batch", type=int, default=2048, help="chats written at once")
    parser.add_argument("--length", type=int, default=512, help="tokens in a chat")
    parser.add_argument("--seed", type=int, default=0, help="for the scripts and the sampling")
    args = parser.parse_args(argv)
    random.seed(args.seed)
    torch.manual_seed(args.seed)

    scripts = Scripts(Tokenizer.from_file(str(args.model / "tokenizer.json")))
    writer = Writer(load_network(args.model), scripts.pieces, args.batch, args.length)
    rounds = [writer.write(scripts.draw(args.batch, args.length)) for _ in tqdm(range(args.rounds), unit="round")]
    tokens, is_answer = (torch.cat(parts) for parts in zip(*rounds, strict=True))
    save_file({"tokens": tokens, "is_answer": is_answer}, args.chats)
    print(f"{len(tokens):,} chats, {int(is_answer.sum()):,} answer tokens")


if __name__ == "__main__":
    main()
