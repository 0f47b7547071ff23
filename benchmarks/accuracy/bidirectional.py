"""A trained bidirectional model on whole answers: what each of its settings costs, and its speed beside the peers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from benchmarks import prompts
from benchmarks.accuracy.denoising import watch
from benchmarks.accuracy.judge import doubled_words, judge
from benchmarks.accuracy.whole_answers import loops
from benchmarks.peers.runtimes import Logits, peers
from benchmarks.speed.modes import race, rate, total
from benchmarks.subject import Subject
from lfm2_diffusion import load
from lfm2_diffusion.backends import sampler
from lfm2_diffusion.backends.passes import Pass, Result, Traits
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.timing import Figures
from lfm2_diffusion.quantization.comparison import Comparison
from lfm2_diffusion.quantization.float_sweep import float_logits
from lfm2_diffusion.quantization.samples import read_chats, sample
from lfm2_diffusion.request.request import Request

JUDGE, SLOTS, RACED_PROMPTS = "smol-1.7b", 128, 4
# A piece of a marker, or a phrase of up to six words three times in a row.
FAULT = re.compile(r"\[/|(?:Answer|Question|SYS)\]|\wAnswer|(?i:\b((?:\w+\W+){1,6}?)\1\1)")
SHORT = {"max_tokens": SLOTS, "grow": True}  # so that an answer which loops does not outweigh the others
SETTINGS: dict[str, dict[str, object]] = {
    "default": {},
    "cached": SHORT | {"cache": "block"},
    "exact": SHORT | {"cache": "none"},
    "two-slots": SHORT | {"steps": SLOTS // 2},
    "blocks-of-8": SHORT | {"block_size": 8},
    "blocks-of-32": SHORT | {"block_size": 32},
    "whole-canvas": SHORT | {"grow": False},
    "from-the-left": SHORT | {"order": "left_to_right"},
    "no-neighbour-rule": SHORT,
}


def answer(engine: Engine, fields: dict[str, object], prompt: str) -> Figures:
    *_, last = frames = list(engine.generate(Request.model_validate(fields | {"prompt": prompt})))
    is_clean = not (doubled_words(last.text) or loops(last.text) or FAULT.search(last.text))
    return watch(frames) | {"prompt": prompt, "whole": last.finish_reason == "stop", "clean": is_clean}


def measure_settings(subject: Subject, settings: Sequence[str], part: str) -> Figures:
    asked = prompts.spread(prompts.own("requests") if part == "test" else prompts.open_questions(), subject.prompts)
    ours = subject.engine
    unruled = replace(ours, planner=replace(ours.planner, config=replace(ours.config, neighbour_rule=False)))
    engines = {name: unruled if name == "no-neighbour-rule" else ours for name in settings}
    figures = race({name: partial(answer, engine, SETTINGS[name]) for name, engine in engines.items()}, asked)
    larger = load(JUDGE, threads=subject.engine.threads)
    for one in (one for answers in figures.values() for one in answers):
        one["ids"] = [*larger.tokenizer.encode(one["text"]), larger.config.eos_token_ids[0]]
        one["loss"], _ = judge(larger.backend, larger.plan(Request(prompt=one["prompt"])).prompt.ids, one["ids"])
    return figures


def settings_table(figures: Figures) -> list[list[str]]:
    text = ["Answers", "Whole", "Clean", "Mean tokens", f"Loss by `{JUDGE}`"]
    rows = [["", *text, "Frames with a token right of a mask", "Tokens a pass", "Tokens a second"]]
    for name, answers in figures.items():
        tokens, passes = total(answers, "tokens"), total(answers, "passes")
        counts = (len(answers), total(answers, "whole"), total(answers, "clean"), tokens / len(answers))
        loss = total(answers, "loss") / sum(len(one["ids"]) for one in answers)
        row = [name, *(f"{count:.0f}" for count in counts), f"{loss:.2f}", f"{total(answers, 'ahead') / passes:.0%}"]
        rows.append([*row, f"{tokens / passes:.2f}", f"{rate(*answers):.1f}"])
    return rows


@dataclass
class Uncached:
    """A peer as a backend under our decoder. As in `transformers`, every pass computes its whole text."""

    logits: Logits
    banned: Sequence[int]
    kernel = "peer"
    traits = Traits(ridge_rows=1.0, bytes_per_position=1)

    def new_cache(self, positions: int) -> object:
        return object()

    def drop_cache(self, cache: object) -> None:
        pass

    def run(self, batch: Sequence[tuple[object, Pass]]) -> list[Result]:
        banned = torch.tensor(self.banned)
        return [sampler.result_of(one, self.logits(one).index_fill(1, banned, -torch.inf)) for _, one in batch]


def in_transformers(subject: Subject) -> Logits:
    """In float32, with the adapter merged, and the head on the masks alone."""
    from peft import PeftModel
    from transformers import AutoModelForMaskedLM

    source = subject.checkpoint.source
    model = AutoModelForMaskedLM.from_pretrained(source.folder, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, source.conversion).merge_and_unload() if source.conversion else model

    @torch.inference_mode()
    def logits(pass_: Pass) -> Tensor:
        return model.decoder(model.head(model.model(torch.tensor([pass_.ids]))[0][0, list(pass_.outputs)]))

    return logits


def measure_peers(subject: Subject) -> Figures:
    """The contenders write other texts, so they are compared by the mean time of a request's passes."""
    checkpoint, ours = subject.checkpoint, subject.engine
    torch.set_num_threads(ours.threads)
    rivals = {"`transformers`, float32": in_transformers(subject), **peers(checkpoint, ours.threads, subject.work)}
    banned = checkpoint.config.suppress_tokens
    engines = {"Ours": ours, "Ours, `cache: none`": ours}
    engines |= {name: replace(ours, backend=Uncached(logits, banned)) for name, logits in rivals.items()}
    short = {"max_tokens": ours.config.max_tokens}
    contenders = {
        name: partial(answer, engine, short | ({} if name == "Ours" else {"cache": "none"}))
        for name, engine in engines.items()
    }
    asked = prompts.spread(prompts.own("requests"), subject.prompts or RACED_PROMPTS)
    figures = {name: {"answers": answers} for name, answers in race(contenders, asked).items()}
    samples = [sample(checkpoint, chat) for chat in read_chats().held_out]
    expected = float_logits(checkpoint, samples)
    for name, engine in engines.items():
        comparison = Comparison(engine.backend)
        comparison.add(samples, expected)
        figures[name] |= comparison.result().model_dump()["denoising"]
    return figures


def peers_table(figures: Figures) -> list[list[str]]:
    rows = [["", "Tokens a second", "ms a pass", "Our pass against it", "Same top token", "Mean KL"]]

    def pass_ms(one: Figures) -> float:
        return 1000 * total(one["answers"], "seconds") / total(one["answers"], "passes")

    for name, one in figures.items():
        speeds = [
            f"{rate(*one['answers']):.1f}",
            f"{pass_ms(one):.0f}",
            f"{pass_ms(one) / pass_ms(figures['Ours']):.1f}x",
        ]
        rows.append([name, *speeds, f"{one['same_top_token']:.1%}", f"{one['mean_kl']:.4f}"])
    return rows
