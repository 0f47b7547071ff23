"""A model with fixed logits: it wants to write `script`, whatever it is asked."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from lfm2_diffusion import Request
from lfm2_diffusion.backends import sampler
from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.decoding.ranking import rank
from lfm2_diffusion.decoding.sequence import DecodeState, first_frame


def position_of(pass_, row):
    start, stop = pass_.kv_skip[row] if pass_.kv_skip else (0, 0)
    return pass_.start + row - (stop - start)


def views(passes):
    """By pass and row, the tokens that the row sees in a cache that all the passes have written to."""
    cache = {}
    for pass_ in passes:
        cache.update(enumerate(pass_.ids, pass_.start))
        rows = zip(pass_.kv_end, pass_.kv_skip, strict=True)
        yield [[cache[place] for place in range(kv_end) if place not in range(*skip)] for kv_end, skip in rows]


def play(
    engine,
    script,
    strength=lambda slot: 20.0,
    denoiser=None,
    guesses=None,
    ridge_rows=14.0,
    config=None,
    after_each=lambda frame: None,
    **fields,
):
    """The frames, and the passes that made them. No engine or backend takes part.

    `script` is text or ids, `denoiser` and `config` changes to the model's. `guesses` is the denoiser's script, if it
    has another. An entry of either may be a dict, from ids to logits.
    """
    config = replace(engine.config, **config or {})
    config = replace(config, scheme=replace(config.scheme, denoiser=replace(config.scheme.denoiser, **denoiser or {})))
    plan = replace(engine.planner, config=config).plan(Request(**{"prompt": "Hi"} | fields), shows_canvas=True)
    script = engine.tokenizer.encode(script) if isinstance(script, str) else script

    def logits_for(pass_):
        logits = torch.zeros(len(pass_.outputs), config.vocab_size)
        for row, output in zip(logits, pass_.outputs, strict=True):
            causal = output < pass_.prefix_rows or bool(pass_.kv_skip and not pass_.use_lora[output])
            ahead = causal or config.scheme.denoiser.logit_shift
            slot = position_of(pass_, output) + ahead - len(plan.prompt.ids)
            source = script if causal or guesses is None else guesses
            wanted = source[slot] if slot < len(source) else config.eos_token_ids[0]
            for token, logit in (wanted if isinstance(wanted, dict) else {wanted: strength(slot)}).items():
                row[token] = logit
        return logits.index_fill(1, torch.tensor(config.suppress_tokens), -torch.inf)

    state = DecodeState(config.scheme, engine.tokenizer, Traits(ridge_rows=ridge_rows, bytes_per_position=1), plan)
    frames, passes = [first_frame(engine.tokenizer, plan)], []
    while pass_ := state.waiting:
        assert pass_.stop <= plan.positions
        passes.append(pass_)
        state.record(sampler.sample_tokens(logits_for(pass_), pass_.sampling))
        frames.append(state.frame(len(passes), 0.01 * len(passes), 0))
        after_each(frames[-1])
    return frames, passes


def ranked(questions, logprob, rows_a_round=1000):
    """The rankings, and all the probes. `logprob` gives that of an answer's last token."""
    asked = []

    def rows(probes):
        asked.extend(probes)
        yield from ()
        return [
            [
                {token: logprob((*one.ids[:depth], token)) for token in ids}
                for depth, ids in zip(one.depths, one.wanted, strict=True)
            ]
            for one in probes
        ]

    with pytest.raises(StopIteration) as ended:
        next(rank(SimpleNamespace(rows=rows, rows_a_round=rows_a_round), questions))
    return ended.value.value, asked
