"""The last stage of `convert`: counts of the model's own text, and a scorer that is fitted to the trained masks."""

import random
from collections.abc import Callable, Iterator
from itertools import islice

from lfm2_diffusion.decoding.causal.scheme import Causal
from lfm2_diffusion.decoding.causal.speculative.rescoring import DraftStatistics, Evidence
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.training import scorer
from lfm2_diffusion.training.chats import Chat, plan_answer, write_chats
from lfm2_diffusion.training.counting import Counter
from lfm2_diffusion.training.prompts import Asked, OwnPrompts, Prompts

SCORED_SLOTS = 12_000  # more do not make the scorer better
LEAST_SCORED_SLOTS = 400  # even past the time: on under half as many, a scorer is worse than none
AT_ONCE, MOST_OVERTIME_CHATS = 16, 64
QUOTING_SHARE, LEAST_QUOTED_TOKENS = 0.3, 30  # of the scorer's chats: those about an earlier answer
GUESSING_UNTIL, COUNTING_UNTIL = 0.6, 0.85  # shares of the time; fitting takes the rest
SEED = 1 << 30  # beyond those of training, so that the scorer's chats are not among the counted


def fit_drafts(
    engine: Engine, given: Prompts | None, counter: Counter, seed: int, share_spent: Callable[[], float]
) -> DraftStatistics | None:
    """`engine` serves the trained model, and `given` are the user's prompts. None if the answers are too short.

    Only chats of the model's own prompts are counted: counts can be read back as text, and folders are uploaded.
    """
    scheme, rng, own = engine.config.scheme, random.Random(seed), OwnPrompts(engine, None)
    assert isinstance(scheme, Causal) and scheme.drafter

    def chats(asked: Iterator[Asked]) -> Iterator[Chat]:
        """A few at a time, as the engine would otherwise read far ahead before the first is done."""
        while True:
            yield from write_chats(engine, [plan_answer(engine, one, rng) for one in islice(asked, AT_ONCE)])

    guessed: list[tuple[Chat, scorer.Guesses]] = []
    own_prompts = own.stream(SEED + seed)

    def with_quotes() -> Iterator[Asked]:
        while True:
            answer = guessed[-1][0].answer[:-1] if guessed and rng.random() < QUOTING_SHARE else []
            is_quoted = LEAST_QUOTED_TOKENS <= len(answer) <= engine.planner.max_model_len // 4
            yield own.about(engine.tokenizer.decode(answer), rng) if is_quoted else next(own_prompts)

    slots = 0
    for chat in chats(given.stream(0) if given else with_quotes()):
        guessed.append((chat, guesses := scorer.guess(engine.backend, scheme.drafter, chat, rng)))
        slots += len(guesses)
        may_stop = slots >= LEAST_SCORED_SLOTS or len(guessed) >= MOST_OVERTIME_CHATS
        if slots >= SCORED_SLOTS or (share_spent() >= GUESSING_UNTIL and may_stop):
            break
    if slots < LEAST_SCORED_SLOTS:
        return None
    for chat in chats(own_prompts):
        counter.add(chat)
        if share_spent() >= COUNTING_UNTIL:
            break

    evidence = Evidence(counter.counts(), engine.config.vocab_size)
    sampling = engine.plan(Request(prompt="Hi")).sampling
    examples = [one for chat, guesses in guessed for one in scorer.examples(evidence, sampling, chat, guesses)]
    return DraftStatistics(evidence, scorer.fit(examples)) if examples else None
