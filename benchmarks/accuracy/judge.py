"""How clean an answer is, by the base model's own measure."""

import math
import re
from collections.abc import Sequence

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.backends.passes import Pass, Sampling

SLIP = 0.01  # of the best token's probability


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
