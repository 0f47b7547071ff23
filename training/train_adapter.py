"""Train a LoRA that lets a causal chat model fill a block of masks.

The chat runs causally on the base weights, which yields both the cache and the teacher's predictions. Blocks run on
the base weights plus the LoRA. Row i of a block's logits is about slot i + 1.
"""

import argparse
import math
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from tqdm import tqdm

from training.device import DEVICE, DTYPE, compiled, graphed
from training.lora import Lora, adapted, load_lora, new_lora, save_lora
from training.muon import Muon
from training.network import (
    Angles,
    Layer,
    Network,
    Shape,
    attend,
    attention_bias,
    causal_layer,
    finish,
    load_network,
    logits,
    project,
    rotary,
)
from training.noise import BLOCKS, Noiser, Noisy, lead_odds

TEACHER_TEMPERATURE = 0.5
DOUBT = 0.4  # the least chance of acceptance that a draft's token is credited with, so that later slots still learn
FEWEST_LEADS = 16  # in a chat that is trained on
HELD_OUT_BATCHES = 8
REPORTS = 10


@dataclass(frozen=True)
class Scores:
    """How well the adapter drafts held-out chats."""

    loss: float  # cross-entropy of the chats' own tokens
    accuracy: list[float]  # of a branch, 2 to 5 slots past the token that it follows

    def __str__(self) -> str:
        return (
            f"held-out loss {self.loss:.3f}, right 2 to 5 ahead {' '.join(f'{share:.3f}' for share in self.accuracy)}"
        )


def noisy_layer(
    shape: Shape, x: Tensor, layer: Layer, factors: Layer, angles: Angles, cache: tuple[Tensor, Tensor], bias: Tensor
) -> Tensor:
    layer = adapted(layer, factors)
    queries, keys, values = project(shape, x, layer, angles)
    attended = attend(queries, torch.cat([cache[0], keys], 2), torch.cat([cache[1], values], 2), bias)
    return finish(shape, x, layer, attended)


def cross_entropies(shape: Shape, x: Tensor, teacher: Tensor, head: Layer, target: Tensor) -> tuple[Tensor, ...]:
    """For each row: the loss against the chat's token, the loss against the teacher, and whether the guess is right."""
    scores = logits(shape, x, head)
    total = scores.logsumexp(-1)
    taught = (logits(shape, teacher, head) / TEACHER_TEMPERATURE).softmax(-1)
    of_target = scores.gather(-1, target[..., None])[..., 0]
    return total - of_target, total - (scores * taught).sum(-1), scores.argmax(-1) == target


class Trainer:
    def __init__(self, network: Network, lora: Lora, chats: dict[str, Tensor], batch: int) -> None:
        self.network, self.lora, self.noiser = network, lora, Noiser()
        tokens, is_answer = chats["tokens"].to(DEVICE).long(), chats["is_answer"].to(DEVICE)
        parts = zip(torch.split(tokens, 512), torch.split(is_answer, 512), strict=True)  # to bound the memory
        odds = torch.cat([lead_odds(*part) for part in parts])
        usable = (odds > 0).sum(1) >= FEWEST_LEADS
        self.chats = tokens[usable], is_answer[usable], odds[usable]
        self.batch, self.held_out_count, self.count = batch, HELD_OUT_BATCHES * batch, int(usable.sum())
        if self.count <= self.held_out_count:
            raise ValueError(f"{self.count} chats have an answer, but {self.held_out_count} are held out: write more")
        self.held_out = [
            self.draw(rows, only_drafts=True)
            for rows in torch.arange(self.held_out_count, device=DEVICE).view(-1, batch)
        ]
        self.causal_layer, self.noisy_layer = compiled(causal_layer), compiled(noisy_layer)
        self.cross_entropies = compiled(cross_entropies)
        self.optimizer = Muon(lora)
        self.rows = torch.zeros(batch, dtype=torch.long, device=DEVICE) + self.held_out_count  # of the next step
        self.unseen = self.rows[:0]
        self.gradients = graphed(self._gradients)

    def draw(self, rows: Tensor, only_drafts: bool = False) -> tuple[Tensor, Noisy]:
        tokens, is_answer, odds = (column[rows] for column in self.chats)
        return tokens, self.noiser(tokens, is_answer, odds, only_drafts)

    def forward(self, tokens: Tensor, noisy: Noisy) -> tuple[Tensor, ...]:
        network, shape, length = self.network, self.network.shape, tokens.shape[1]
        teacher = network.embedding[tokens].float()
        x = network.embedding[noisy.ids].float().requires_grad_()  # so the first layer compiles like the others
        causal_angles, angles = rotary(shape, torch.arange(length, device=DEVICE)), rotary(shape, noisy.positions)
        bias = attention_bias(shape, self.noiser.sees(noisy, length), network.embedding.dtype)
        for layer, factors in zip(network.layers, self.lora, strict=True):
            teacher, keys, values = self.causal_layer(shape, teacher, layer, causal_angles)
            x = self.noisy_layer(shape, x, layer, factors, angles, (keys, values), bias)
        teacher = teacher.gather(1, noisy.positions.clamp(max=length - 1)[..., None].expand_as(x))
        return self.cross_entropies(shape, x, teacher, network.head, noisy.target)

    def weights(self, noisy: Noisy, hard_loss: Tensor) -> Tensor:
        """A draft's token is worth the accepted tokens that hang on it; other masks count less the deeper they lie."""
        accepted = DOUBT + (1 - DOUBT) * torch.exp(-hard_loss)
        survives = self.noiser.sum_so_far(accepted.log()).exp() * (noisy.scored & ~noisy.after_end)
        at_stake = 0.5 * self.noiser.sum_from_here(survives) / accepted
        weights = torch.where(noisy.is_draft, at_stake, torch.exp((1 - noisy.distance) / 5)) + 0.03
        return weights * noisy.scored * torch.where(noisy.after_end, 0.2, 1.0)

    def _gradients(self) -> list[Tensor]:
        tokens, noisy = self.draw(self.rows)
        hard, soft, _ = self.forward(tokens, noisy)
        # A draft's first row knows all that the teacher knows. Past the end of an answer the teacher is no guide.
        trust = torch.where(noisy.is_draft & (noisy.distance == 1), 1.0, 0.5) * ~noisy.after_end
        weights = self.weights(noisy, hard.detach())
        loss = (torch.lerp(hard, soft, trust) * weights).sum() / weights.sum()
        return [gradient.contiguous() for gradient in torch.autograd.grad(loss, self.optimizer.parameters)]

    def step(self, rate: float) -> None:
        if len(self.unseen) < self.batch:
            order = torch.randperm(max(self.count - self.held_out_count, self.batch), device=DEVICE)
            self.unseen = self.held_out_count + order % (self.count - self.held_out_count)
        self.rows.copy_(self.unseen[: self.batch])
        self.unseen = self.unseen[self.batch :]
        self.optimizer.step(self.gradients(), rate)

    def scores(self) -> Scores:
        batches = []
        for tokens, noisy in self.held_out:
            hard, _, right = (column.detach() for column in self.forward(tokens, noisy))
            batches.append((hard, right, noisy.scored & ~noisy.after_end))
        hard, right, counted = (torch.cat(column) for column in zip(*batches, strict=True))
        in_branch, offset = counted & self.noiser.is_branch, self.noiser.offset
        accuracy = [right[in_branch & (offset == row)].float().mean().item() for row in range(4)]
        return Scores(loss=hard[counted].mean().item(), accuracy=accuracy)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", type=Path, help="the base model's folder")
    parser.add_argument("chats", type=Path, help="what training.self_chat wrote")
    parser.add_argument("out", type=Path, help="the adapter's folder, rewritten at every report")
    parser.add_argument("--start", type=Path, help="an adapter to train further")
    parser.add_argument("--steps", type=int, default=10_000, help="optimiser steps")
    parser.add_argument("--seconds", type=float, default=math.inf, help="shorten the schedule to end within this time")
    parser.add_argument("--batch", type=int, default=16, help="chats in a step")
    parser.add_argument("--rate", type=float, default=1e-3, help="peak learning rate")
    parser.add_argument(
        "--bfloat16", action="store_true", help="on a CPU too: twice as fast if it has the instructions"
    )
    parser.add_argument("--base-name", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for adapter_config.json")
    parser.add_argument("--seed", type=int, default=0, help="for the first weights and the noise")
    args = parser.parse_args(argv)
    deadline = time.monotonic() + args.seconds
    torch.manual_seed(args.seed)

    network = load_network(args.model, torch.bfloat16 if args.bfloat16 else DTYPE)
    lora = load_lora(network, args.start) if args.start else new_lora(network)
    trainer = Trainer(network, lora, load_file(args.chats), args.batch)
    print(f"step 0: {trainer.scores()}")
    began, step, progress, reports = time.monotonic(), 0, 0.0, 0
    with tqdm(total=args.steps, unit="step") as bar:
        while progress < 1:
            # Warm up over the first 2% of the run and decay to zero over the last 80%.
            trainer.step(args.rate * min((progress + 1 / args.steps) / 0.02, 1, (1 - progress) / 0.8))
            step += 1
            bar.update()
            progress = max(step / args.steps, (time.monotonic() - began) / max(deadline - began, 1e-9))
            if int(progress * REPORTS) > reports:
                reports = int(progress * REPORTS)
                bar.write(f"step {step}: {trainer.scores()}")
                save_lora(lora, args.out, args.base_name)
    print(f"{step:,} steps, {step * args.batch * sum(BLOCKS):,} slots, {trainer.count:,} chats")


if __name__ == "__main__":
    main()
