"""An engine whose model has fixed logits: it wants to write `script`, whatever it is asked."""

from dataclasses import replace

import torch

from lfm2_diffusion import Request
from lfm2_diffusion.backends import choosing
from lfm2_diffusion.models.model import Model


class ScriptedBackend:
    kernel, exact_rows, free_rows = "scripted", True, 14.0

    def __init__(self, card, offset, script, strength):
        self.card, self.offset, self.script, self.strength = card, offset, script, strength
        self.passes = []

    def new_cache(self, positions):
        return None

    def logits(self, cache, pass_):
        self.passes.append(pass_)
        causal = self.card.scheme == "causal_prefix" and pass_.sees[0] == pass_.start + 1
        logits = torch.zeros(len(pass_.outputs), self.card.vocabulary)
        for row, output in zip(logits, pass_.outputs, strict=True):
            slot = pass_.start + output + (causal or self.card.shifted) - self.offset
            row[self.script[slot] if slot < len(self.script) else self.card.end_ids[0]] = self.strength(slot)
        return logits.index_fill(1, torch.tensor(self.card.banned_ids), -torch.inf)

    def choose(self, cache, pass_, sampling):
        return choosing.choose(self.logits(cache, pass_), sampling)


def play(engine, script, strength=lambda slot: 20.0, card=None, **fields):
    """The frames, and the passes that made them. `script` is text or ids, and `card` changes to the model's card."""
    request = Request(**{"prompt": "Hi"} | fields)
    model, card = engine.model, replace(engine.model.card, **card or {})
    ids = model.tokenizer.encode(script) if isinstance(script, str) else script
    backend = ScriptedBackend(card, len(engine.plan(request).prompt_ids), ids, strength)
    return list(replace(engine, model=Model(card, model.tokenizer, backend)).generate(request)), backend.passes
