"""Greedy decoding of many prompts at once, to score an adapter in seconds on a GPU.

Each prompt's decoder is a generator that asks for passes, so it reads as if it ran alone.
"""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from training.device import DEVICE
from training.lora import Lora, adapted
from training.network import (
    END,
    MASK,
    Network,
    attend,
    attention_bias,
    causal_layer,
    finish,
    logits,
    project,
    rotary,
    writable,
)

THRESHOLD = 0.9


@dataclass(frozen=True)
class Pass:
    block: list[int]
    start: int  # the position of the block's first token, counted from the end of the prompt
    denoise: bool = False  # adapter on and bidirectional; otherwise the base model, causal


@dataclass
class Answer:
    tokens: list[int]
    passes: int = 1  # the prompt's


Guesses = tuple[list[int], list[float]]  # the best token after each slot, and its probability
Decoder = Generator[Pass, Guesses, None]  # extends the tokens that it was given, which start as the prompt pass's one


def unfinished(tokens: list[int], length: int) -> bool:
    return END not in tokens and len(tokens) < length


def autoregressive(tokens: list[int], length: int) -> Decoder:
    while unfinished(tokens, length):
        tokens += (yield Pass(tokens[-1:], len(tokens) - 1))[0]


def speculative(tokens: list[int], length: int, size: int) -> Decoder:
    while unfinished(tokens, length):
        lead, start = tokens[-1:], len(tokens) - 1
        draft = (yield Pass(lead + [MASK] * (size - 1), start, denoise=True))[0][:-1]
        checked, _ = yield Pass(lead + draft, start)
        agreed = next((slot for slot, token in enumerate(draft) if token != checked[slot]), len(draft))
        tokens += checked[: agreed + 1]


def slots_to_reveal(confidence: dict[int, float], steps_left: int) -> list[int]:
    """The sure slots and enough others to finish in time; neighbours go together only when the count needs them."""
    ranked = sorted(confidence, key=lambda slot: -confidence[slot])
    quota = math.ceil(len(ranked) / steps_left)
    taken: list[int] = []
    for slot in ranked:
        if (confidence[slot] >= THRESHOLD or len(taken) < quota) and not {slot - 1, slot + 1} & set(taken):
            taken.append(slot)
    return taken + [slot for slot in ranked if slot not in taken][: max(0, quota - len(taken))]


def diffusion(tokens: list[int], length: int, size: int, steps: int) -> Decoder:
    while unfinished(tokens, length):
        block, start = tokens[-1:] + [MASK] * (size - 1), len(tokens) - 1
        for steps_left in range(steps, 0, -1):
            if MASK not in block[: block.index(END) if END in block else size]:
                break
            guesses, chances = yield Pass(block, start, denoise=True)
            confidence = {slot: chances[slot - 1] for slot in range(size) if block[slot] == MASK}
            for slot in slots_to_reveal(confidence, steps_left):
                block[slot] = guesses[slot - 1]
        tokens += block[1:]
        if unfinished(tokens, length):
            tokens += (yield Pass(block, start))[0][-1:]


def padded(rows: list[list[int]]) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [END] * (width - len(row)) for row in rows], device=DEVICE)


class Batch:
    """The prompts' cache. A pass overwrites it from its block's start on, so a rejected draft needs no undoing."""

    def __init__(self, network: Network, lora: Lora, prompts: list[list[int]], room: int) -> None:
        self.network, self.prompts, shape = network, prompts, network.shape
        self.adapted = [adapted(layer, factors) for layer, factors in zip(network.layers, lora, strict=True)]
        self.rows = torch.arange(len(prompts), device=DEVICE)[:, None]
        self.lengths = torch.tensor([[len(prompt)] for prompt in prompts], device=DEVICE)
        x, caches = self.causal(prompts)
        self.caches = [[F.pad(part, (0, 0, 0, room)) for part in cache] for cache in caches]
        last = x[self.rows, self.lengths - 1]
        self.first_tokens: list[list[int]] = writable(logits(shape, last, network.head)).argmax(-1).tolist()

    def causal(self, texts: list[list[int]]) -> tuple[Tensor, list[list[Tensor]]]:
        x, caches = self.network.embedding[padded(texts)].float(), []
        angles = rotary(self.network.shape, torch.arange(x.shape[1], device=DEVICE))
        for layer in self.network.layers:
            x, *cache = causal_layer(self.network.shape, x, layer, angles)
            caches.append(cache)
        return x, caches

    def run(self, passes: dict[int, Pass], denoise: bool) -> dict[int, Guesses]:
        """One pass for each of some rows. The others compute along, and write to the cache's spare last position."""
        network, shape = self.network, self.network.shape
        filler, columns = next(iter(passes.values())), torch.arange(self.caches[0][0].shape[2], device=DEVICE)
        asked = [passes.get(row, filler) for row in range(len(self.prompts))]
        ids = padded([each.block for each in asked])
        positions = self.lengths + padded([[each.start] for each in asked]) + columns[: ids.shape[1]]
        active = torch.tensor([[row in passes] for row in range(len(asked))], device=DEVICE)
        written = torch.where(active, positions, len(columns) - 1)
        horizon = positions[:, -1:].expand_as(positions) if denoise else positions
        bias = attention_bias(shape, columns <= horizon[..., None], network.embedding.dtype)
        x, angles = network.embedding[ids].float(), rotary(shape, positions)
        for layer, (keys, values) in zip(self.adapted if denoise else network.layers, self.caches, strict=True):
            queries, key, value = project(shape, x, layer, angles)
            keys[self.rows, :, written], values[self.rows, :, written] = key.transpose(1, 2), value.transpose(1, 2)
            x = finish(shape, x, layer, attend(queries, keys, values, bias))
        best = writable(logits(shape, x, network.head)).softmax(-1).max(-1)
        tokens, chances = best.indices.tolist(), best.values.tolist()
        return {row: (tokens[row], chances[row]) for row in passes}

    def decode(self, decoder: Callable[[list[int], int], Decoder], length: int) -> list[Answer]:
        answers = [Answer(list(first)) for first in self.first_tokens]
        decoders = [decoder(answer.tokens, length) for answer in answers]
        waiting = {row: asked for row, each in enumerate(decoders) if (asked := next(each, None))}
        while waiting:
            denoise = any(asked.denoise for asked in waiting.values())
            passes = {row: asked for row, asked in waiting.items() if asked.denoise == denoise}
            for row, guesses in self.run(passes, denoise).items():
                answers[row].passes += 1
                try:
                    waiting[row] = decoders[row].send(guesses)
                except StopIteration:
                    del waiting[row]
        for answer in answers:
            del answer.tokens[min(length, answer.tokens.index(END) + 1 if END in answer.tokens else length) :]
        return answers

    def base_loss(self, answers: list[Answer]) -> float:
        """The base model's cross-entropy on the answers, in nats a token: broken text scores high."""
        x, _ = self.causal([prompt + answer.tokens for prompt, answer in zip(self.prompts, answers, strict=True)])
        total = 0.0
        for row, prompt, answer in zip(x, self.prompts, answers, strict=True):
            scores = logits(self.network.shape, row[len(prompt) - 1 :][: len(answer.tokens)], self.network.head)
            total += F.cross_entropy(scores, padded([answer.tokens])[0], reduction="sum").item()
        return total / sum(len(answer.tokens) for answer in answers)
