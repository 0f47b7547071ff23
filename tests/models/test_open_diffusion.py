"""Against the stock classes, and plain versions of the makers' samplers that compute everything in every pass."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from lfm2_diffusion import LoadError, Request, load
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.decoding.request import Extras, Read
from tests import open_checkpoints
from tests.checkpoints import read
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
        self.model, self.mask, self.start = model, model.exact.card.mask_id, len(prompt)
        self.ids = torch.tensor([*prompt, *[self.mask] * length])

    def guesses(self, stop=None):
        """By position, the probabilities of its token."""
        logits = stock_logits(self.model.stock, self.model.kind, self.ids[:stop].tolist())[:, : self.mask]
        return logits.softmax(-1)

    def masks(self, start, stop):
        return [at for at in range(start, min(stop, len(self.ids))) if self.ids[at] == self.mask]

    def reveal(self, odds, places):
        self.ids[places] = odds[places].argmax(-1)

    def fill(self, start, stop, seen, threshold):
        """The surest mask and any above the threshold, until none is left."""
        while masks := self.masks(start, stop):
            odds = self.guesses(seen).roll(int(self.model.kind.shifted), 0)
            surest = max(masks, key=lambda at: odds[at].max())
            self.reveal(odds, [at for at in masks if at == surest or odds[at].max() > threshold])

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
        times = torch.linspace(1, 0.001, steps + 1, dtype=torch.float64)
        for step in range(steps):
            masks, odds = self.masks(0, len(self.ids)), self.guesses().roll(1, 0)
            count = int(len(masks) * (1 - times[step + 1] / times[step])) if step < steps - 1 else len(masks)
            self.reveal(odds, sorted(masks, key=lambda at: torch.special.entr(odds[at]).sum())[:count])


def test_the_network_matches_the_stock_class(model):
    ids, blueprint = some_ids(70), read(model.folder)
    pass_ = Pass(ids, 0, blueprint.card.scheme.sight.sees(range(70), 70), range(70))
    expected = stock_logits(model.stock, model.kind, ids)[:, : blueprint.card.vocabulary]
    torch.testing.assert_close(run(float_backend(blueprint), pass_), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("prompt_length", [31, 32, 33, 300])
def test_the_decoder_writes_the_makers_tokens(model, prompt_length):
    prompt = some_ids(prompt_length, seed=prompt_length)
    length = 32 + -prompt_length % 32
    maker, options = Maker(model, prompt, length), {"max_tokens": length, "ignore_eos": True, "cache": "none"}
    if model.name == "dream":
        maker.by_entropy(length)
        options["block_size"] = length
    elif model.kind.grid:
        maker.on_a_grid(*{"bd3lm": (32, 1), "sdar": (4, 0.85), "fast": (8, 0.9)}[model.name])
    else:
        maker.in_blocks_of_the_answer()
    *_, last = model.exact.run(model.exact.plan(Request(**options), Extras(raw_prompt=tuple(prompt))))
    assert list(last.ids) == maker.ids[prompt_length:].tolist()


def test_a_cached_block_is_the_whole_pass_until_it_reveals(model):
    first, second = (
        next(model.exact.run(model.exact.plan(Request(prompt="Hi", cache=use)))) for use in ("block", "none")
    )
    assert first.ids == second.ids and first.revealed


def test_int8_follows_float(model):
    assert model.int8.fidelity.denoising.mean_kl < 0.03


def test_a_read_is_about_each_slot(model):
    prompt, card = some_ids(31), model.exact.card
    extras = Extras(
        raw_prompt=tuple(prompt), read=Read(canvas=(card.mask_id, 40, *[card.mask_id] * 31), read_only=True)
    )
    *_, last = model.exact.run(model.exact.plan(Request(), extras))
    maker = Maker(model, [*prompt, card.mask_id, 40], 31)
    odds = maker.guesses().roll(int(model.kind.shifted), 0)[31:]
    assert last.confidence == pytest.approx(
        [float(row[token]) for row, token in zip(odds, last.ids, strict=True)], abs=1e-4
    )


def test_every_shape_holds(model):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}, "b": {"enum": ["x y", 3]}},
        "required": ["a", "b"],
    }
    form, gaps, label = model.int8.answer_all(
        [
            Request(prompt="Hi", structured_outputs={"json": schema | {"additionalProperties": False}}),
            Request(canvas=["One", {"regex": "[0-9]{2}"}, " and", {"choice": ["up", "down"]}, "."]),
            Request(prompt="Hi", structured_outputs={"choice": ["yes", "no way"]}),
        ]
    )
    assert json.loads(form.text).keys() == {"a", "b"} and form.finish_reason == "stop"
    assert gaps.gaps[0].isdigit() and gaps.gaps[1] in ("up", "down") and gaps.text.startswith("One")
    assert label.scores[label.text] == max(label.scores.values())


def test_company_and_reuse_change_nothing(model):
    requests = [Request(prompt="Tell me. " * count, max_tokens=40, temperature=1, seed=count) for count in (1, 30, 31)]
    alone = [model.int8.answer(request.model_copy(update={"cache_salt": str(request.seed)})) for request in requests]
    for _ in range(2):
        together = list(model.int8.answer_all(requests))
        assert [one.ids for one in together] == [one.ids for one in alone]
    assert (together[-1].cached_tokens > 64) == bool(model.kind.grid)


def test_the_prompt_is_the_makers_and_a_typed_mask_is_text(model):
    tokenizer, card = model.exact.tokenizer, model.exact.card
    ids = model.exact.plan(Request(prompt=model.kind.mask)).prompt_ids
    text = b"".join(map(tokenizer.spelling, ids)).decode()
    assert card.mask_id not in ids and model.kind.mask in text
    assert text.endswith("assistant\n<think>\n\n</think>\n\n") == (model.kind.model_type == "a2d-qwen3")
    assert tokenizer.piece(card.closing_ids[0]) == ("<|eot_id|>" if model.name == "llada" else "<|im_end|>")


def test_a_tokenizer_from_its_parts_is_that_of_transformers(written, tmp_path):
    folder = shutil.copytree(written["dream"][0], tmp_path / "dream", ignore=shutil.ignore_patterns("config.json"))
    text = "It's 2026, WE'LL see:\r\n\n   the  cafe\u0301 🦊<|im_end|><think> x<|mask|>"
    assert read(written["dream"][0]).tokenizer.encode_marked(text) == AutoTokenizer.from_pretrained(folder).encode(text)


def test_a_renamed_folder_says_what_it_needs(written, tmp_path):
    folder = shutil.copytree(written["bd3lm"][0], tmp_path / "mine")
    with pytest.raises(LoadError, match="diffusion_scheme"):
        read(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"diffusion_scheme": "bd3lm"}))
    assert read(folder).card.scheme.grid == 32
    assert read(shutil.copytree(written["sdar"][0], tmp_path / "SDAR-4B-Chat-b16")).card.scheme.grid == 16
