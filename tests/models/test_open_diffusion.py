"""Against the stock classes, and plain versions of the makers' samplers that compute everything in every pass."""

import json
import math
import shutil
from contextlib import ExitStack
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from lfm2_diffusion import LoadError, Request, load
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.decoding.masked.scoring import OPEN_MASKS
from lfm2_diffusion.engine import cache_check
from lfm2_diffusion.quantization.samples import read_chats
from lfm2_diffusion.request.prompt import Raw
from lfm2_diffusion.tasks.read import ReadRequest
from tests import open_checkpoints
from tests.checkpoints import edit_config, read
from tests.open_checkpoints import KINDS, stock_logits
from tests.passes import float_backend, run, some_ids


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("open")
    return {name: (root / name, open_checkpoints.write(root / name, name)) for name in KINDS}


@pytest.fixture(scope="module", params=KINDS)
def model(request, written):
    folder, stock = written[request.param]
    engines = {"exact": load(folder, backend="float", threads=1), "int8": load(folder, threads=1)}
    return SimpleNamespace(name=request.param, kind=KINDS[request.param], folder=folder, stock=stock, **engines)


class Maker:
    def __init__(self, model, prompt, length):
        self.model, self.mask, self.start = model, model.exact.config.blank_id, len(prompt)
        self.ids = torch.tensor([*prompt, *[self.mask] * length])
        self.confidence = {}

    def guesses(self, stop=None):
        """By position, the probabilities of its token."""
        logits = stock_logits(self.model.stock, self.model.kind, self.ids[:stop].tolist())[:, : self.mask]
        return logits.softmax(-1)

    def masks(self, start, stop):
        return [at for at in range(start, min(stop, len(self.ids))) if self.ids[at] == self.mask]

    def reveal(self, probs, places):
        self.ids[places] = probs[places].argmax(-1)
        self.confidence |= {at: float(probs[at].max()) for at in places}

    def fill(self, start, stop, seen, threshold):
        """The surest mask and any above the threshold, until none is left."""
        while masks := self.masks(start, stop):
            probs = self.guesses(seen).roll(int(self.model.kind.shifted), 0)
            surest = max(masks, key=lambda at: probs[at].max())
            self.reveal(probs, [at for at in masks if at == surest or probs[at].max() > threshold])

    def in_blocks_of_the_answer(self):
        for start in range(self.start, len(self.ids), 32):
            self.fill(start, start + 32, None, 1)

    def on_a_grid(self, part, threshold):
        grid = self.model.kind.grid
        for start in range(self.start // grid * grid, len(self.ids), grid):
            if self.model.kind.shifted and start >= self.start:
                self.ids[start] = self.guesses(start)[-1].argmax()
            for first in range(start, start + grid, part):
                self.fill(first, first + part, start + grid, threshold)

    def by_entropy(self, steps):
        """In blocks of as many slots."""
        times = torch.linspace(1, 0.001, steps + 1, dtype=torch.float64)
        for start, step in product(range(self.start, len(self.ids), steps), range(steps)):
            masks = self.masks(start, start + steps)
            if count := int(len(masks) * (1 - times[step + 1] / times[step])) if step < steps - 1 else len(masks):
                probs = self.guesses().roll(1, 0)
                self.reveal(probs, sorted(masks, key=lambda at: torch.special.entr(probs[at]).sum())[:count])

    def write(self, dream_block):
        if self.model.name == "dream":
            self.by_entropy(dream_block)
        elif self.model.kind.grid:
            self.on_a_grid(*{"bd3lm": (32, 1), "sdar": (4, 0.85), "fast": (8, 0.9)}[self.model.name])
        else:
            self.in_blocks_of_the_answer()
        return self.ids[self.start :].tolist()


class DualCacheMaker(Maker):
    """Fast-dLLM's cache: outside its block, a pass reads the keys and values of the block's first pass."""

    block = None

    def guesses(self, stop=None):
        first = self.masks(self.start, len(self.ids))[0]
        start = first - (first - self.start) % 32
        if start != self.block:
            self.block, self.stored = start, {}
        rows = slice(min(start, first - self.model.kind.shifted), start + 32)

        def through_the_cache(module, _, states):
            self.stored.setdefault(module, states.clone())[:, rows] = states[:, rows]
            return self.stored[module].clone()

        with ExitStack() as hooks:
            for name, module in self.model.stock.named_modules():
                if name.endswith(("k_proj", "v_proj")):
                    hooks.enter_context(module.register_forward_hook(through_the_cache))
            return super().guesses(stop)


def test_the_network_matches_the_stock_class(model):
    ids, checkpoint = some_ids(70), read(model.folder)
    pass_ = Pass(ids, 0, checkpoint.config.scheme.denoiser.kv_end(range(70), 70), range(70))
    expected = stock_logits(model.stock, model.kind, ids)[:, : checkpoint.config.vocab_size]
    torch.testing.assert_close(run(float_backend(checkpoint), pass_), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("prompt_length", [31, 32, 33, 300])
def test_the_decoder_writes_the_makers_tokens(model, prompt_length):
    prompt = some_ids(prompt_length, seed=prompt_length)
    length = 32 + -prompt_length % 32
    options = {"max_tokens": length, "ignore_eos": True, "cache": "none", "temperature": 0}
    if model.name == "dream":
        options["block_size"] = length
    *_, last = model.exact.run(model.exact.plan(Request(**options), Raw(tuple(prompt))))
    assert list(last.ids) == Maker(model, prompt, length).write(length)


def test_the_cache_is_exact_on_a_grid_and_fast_dllms_under_full_attention(model):
    prompt, request = some_ids(31), Request(max_tokens=65, ignore_eos=True, cache="block", temperature=0)
    *_, last = model.exact.run(model.exact.plan(request, Raw(tuple(prompt))))
    exact = Maker(model, prompt, 65)
    exact.write(32)
    maker = exact if model.kind.grid else DualCacheMaker(model, prompt, 65)
    assert list(last.ids) == maker.write(32)
    found = dict(enumerate(last.confidence, start=31))
    assert {at: found[at] for at in maker.confidence} == pytest.approx(maker.confidence, abs=1e-4)
    assert model.kind.grid or maker.confidence != pytest.approx(exact.confidence, abs=1e-2)


@pytest.mark.parametrize("model", ["mdlm", "dream", "llada"], indirect=True)
def test_what_the_cache_costs_is_measured_as_on_the_stock_class(model, monkeypatch):
    """On the second pass of the first answer."""
    monkeypatch.setattr(cache_check, "ROUND_PASSES", 1)
    monkeypatch.setattr(cache_check, "MOST_ROUNDS", 1)
    request = Request(messages=read_chats().held_out[0].messages, max_tokens=64)
    plan, shift = model.exact.plan(request), int(model.kind.shifted)
    maker = DualCacheMaker(model, plan.prompt.ids, 64)
    maker.guesses()
    after = next(model.exact.run(plan))
    for slot in after.revealed:
        maker.ids[maker.start + slot] = after.ids[slot]
    rows = [at - shift for at in maker.masks(maker.start, maker.start + 32)]
    exact, cached = Maker.guesses(maker)[rows], maker.guesses()[rows]

    found = cache_check.check_cache(model.exact.planner, model.exact.backend)
    assert found.positions == len(rows)
    assert found.mean_kl == pytest.approx(float((exact * (exact / cached).log()).sum(-1).mean()), abs=1e-5)
    assert found.mean_kl > 1e-4
    assert found.same_top_token == round(float((exact.argmax(-1) == cached.argmax(-1)).double().mean()), 4)


def test_only_an_approximate_cache_is_measured(model):
    for engine in (model.exact, model.int8):
        assert bool(engine.fidelity and engine.fidelity.cache) == (not model.kind.grid)


def test_int8_follows_float(model):
    """These random weights give 0.003 to 0.008."""
    assert model.int8.fidelity.denoising.mean_kl < 0.012


def test_a_read_is_about_each_slot(model):
    prompt, config = some_ids(31), model.exact.config
    seeded = ReadRequest(canvas=(config.blank_id, 40, *[config.blank_id] * 31), read_only=True)
    *_, last = model.exact.run(model.exact.plan(Request(), Raw(tuple(prompt)), seeded.lay_out))
    maker = Maker(model, [*prompt, config.blank_id, 40], 31)
    probs = maker.guesses().roll(int(model.kind.shifted), 0)[31:]
    expected = [float(row[token]) for row, token in zip(probs, last.ids, strict=True)]
    # The fixed slot is scored, and not chosen, so the mask counts among its ids.
    logits = stock_logits(model.stock, model.kind, maker.ids.tolist())[32 - model.kind.shifted, : config.vocab_size]
    expected[1] = float(logits.softmax(-1)[40])
    assert last.confidence == pytest.approx(expected, abs=1e-4)


def test_a_label_is_scored_by_the_chain_rule_on_the_stock_class(model):
    prompt, config, kind = some_ids(31), model.exact.config, model.kind

    labels = ("yes", "no way", "up")

    def likelihood(label):
        ids, total = [*model.exact.tokenizer.encode(label), config.closing_ids[0]], 0.0
        for slot, token in enumerate(ids):
            text = [*prompt, *ids[:slot], *[config.blank_id] * OPEN_MASKS]
            text += [config.blank_id] * (-len(text) % (kind.grid or 1))
            logits = stock_logits(model.stock, kind, text)[len(prompt) + slot - kind.shifted, : config.vocab_size]
            total += float(logits.log_softmax(-1)[token])
        return total

    expected = {label: likelihood(label) for label in labels}
    request = Request(structured_outputs={"choice": list(expected)}, cache="none")
    *_, last = model.exact.run(model.exact.plan(request, Raw(tuple(prompt))))
    shares = torch.tensor([*expected.values()]).log_softmax(0).tolist()
    assert [math.log(last.scores[label]) for label in labels] == pytest.approx(shares, abs=2e-3)
    assert last.text == max(expected, key=expected.get)


def test_every_structured_output_holds(model):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}, "b": {"enum": ["x y", 3]}},
        "required": ["a", "b"],
    }
    form, gaps, label = model.int8.answer_all(
        [
            Request(prompt="Hi", structured_outputs={"json": schema | {"additionalProperties": False}}),
            Request(canvas=["One", {"regex": "[0-9]{2}"}, " and", {"choice": ["up", "down"]}, "."]),
            choice := Request(prompt="Hi", structured_outputs={"choice": ["yes", "no way"]}, cache="none"),
        ]
    )
    assert json.loads(form.text).keys() == {"a", "b"} and form.finish_reason == "stop"
    assert gaps.gaps[0].isdigit() and gaps.gaps[1] in ("up", "down") and gaps.text.startswith("One")
    other = model.int8.answer(choice.model_copy(update={"prompt": "Bye"}))
    assert label.scores == model.int8.answer(choice).scores != other.scores
    assert label.text == max(("yes", "no way"), key=label.scores.__getitem__)


def test_batching_and_prefix_caching_change_nothing(model):
    requests = [Request(prompt="Tell me. " * count, max_tokens=40, temperature=1, seed=count) for count in (1, 30, 31)]
    alone = [model.int8.answer(request.model_copy(update={"cache_salt": str(request.seed)})) for request in requests]
    for _ in range(2):
        together = list(model.int8.answer_all(requests))
        assert [one.ids for one in together] == [one.ids for one in alone]
    assert (together[-1].cached_tokens > 64) == bool(model.kind.grid)


def test_the_prompt_is_the_makers_and_a_typed_mask_is_text(model):
    tokenizer, config = model.exact.tokenizer, model.exact.config
    ids = model.exact.plan(Request(prompt=model.kind.mask)).prompt.ids
    text = b"".join(map(tokenizer.spelling, ids)).decode()
    assert config.blank_id not in ids and model.kind.mask in text
    assert text.endswith("assistant\n<think>\n\n</think>\n\n") == (model.kind.model_type == "a2d-qwen3")
    assert tokenizer.piece(config.closing_ids[0]) == ("<|eot_id|>" if model.name == "llada" else "<|im_end|>")


def test_a_tokenizer_from_its_parts_is_that_of_transformers(written, tmp_path):
    folder = shutil.copytree(written["dream"][0], tmp_path / "dream", ignore=shutil.ignore_patterns("config.json"))
    text = "It's 2026, WE'LL see:\r\n\n   the  cafe\u0301 🦊<|im_end|><think> x<|mask|>"
    assert read(written["dream"][0]).tokenizer.encode_marked(text) == AutoTokenizer.from_pretrained(folder).encode(text)


def test_a_renamed_folder_says_what_it_needs(written, tmp_path):
    folder = shutil.copytree(written["bd3lm"][0], tmp_path / "mine")
    with pytest.raises(LoadError, match="diffusion_scheme"):
        read(folder)
    edit_config(folder, diffusion_scheme="bd3lm")
    assert read(folder).config.scheme.denoiser.grid == 32


@pytest.mark.parametrize(
    ("path", "stated", "grid"),
    [
        ("SDAR-4B-Chat-b16", None, 16),
        ("SDAR-1.7B-Chat", None, 4),
        ("models--JetLM--SDAR-1.7B-Chat/snapshots/1f", None, 4),
        ("runs-b32/SDAR-8B-Chat", None, 4),
        ("mine-b4", None, 4),
        ("SDAR-1.7B-Chat", 8, 8),
        ("model", None, None),
        ("SDAR-4B-Chat-tuned", None, None),
    ],
)
def test_sdars_grid_is_stated_or_named_and_never_guessed(written, tmp_path, path, stated, grid):
    edit_config(folder := shutil.copytree(written["sdar"][0], tmp_path / path), bd_size=stated)
    if grid:
        assert read(folder).config.scheme.denoiser.grid == grid
    else:
        with pytest.raises(LoadError, match="bd_size"):
            read(folder)
