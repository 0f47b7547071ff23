"""The last stage of `convert`: counts of the model's own text, and a scorer that is fitted to the trained masks."""

import random
from collections.abc import Callable, Iterable, Iterator

from lfm2_diffusion.decoding.schemes.causal import Causal
from lfm2_diffusion.decoding.speculative.rescoring import DraftStatistics, Evidence
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.tasks.request import Request
from lfm2_diffusion.training import scorer
from lfm2_diffusion.training.chats import Chat, plan_answer, write_chats
from lfm2_diffusion.training.counting import Counter
from lfm2_diffusion.training.prompts import Asked, OwnPrompts, Prompts

SCORED_SLOTS = 12_000  # more do not make the scorer better
QUOTING_SHARE, LEAST_QUOTED_TOKENS = 0.3, 30  # of the scorer's chats: those about an earlier answer
GUESSING_UNTIL, COUNTING_UNTIL = 0.6, 0.85  # shares of the time; fitting takes the rest
SEED = 1 << 30  # beyond those of training, so that the scorer's chats are not among the counted


def fit_drafts(
    engine: Engine, given: Prompts | None, counter: Counter, seed: int, share_spent: Callable[[], float]
) -> DraftStatistics | None:
    """`engine` serves the trained model, and `given` are the user's prompts. None if no answer has a second token.

    Only chats of the model's own prompts are counted: counts can be read back as text, and folders are uploaded.
    """
    scheme, rng, own = engine.config.scheme, random.Random(seed), OwnPrompts(engine, None)
    assert isinstance(scheme, Causal) and scheme.drafter

    def chats(asked: Iterable[Asked], until: float) -> Iterator[Chat]:
        for chat in write_chats(engine, (plan_answer(engine, one, rng) for one in asked)):
            yield chat
            if share_spent() >= until:
                return

    guessed: list[tuple[Chat, scorer.Guesses]] = []
    own_prompts = own.stream(SEED + seed)

    def with_quotes() -> Iterator[Asked]:
        while True:
            answer = guessed[-1][0].answer[:-1] if guessed and rng.random() < QUOTING_SHARE else []
            is_quoted = LEAST_QUOTED_TOKENS <= len(answer) <= engine.planner.max_model_len // 4
            yield own.about(engine.tokenizer.decode(answer), rng) if is_quoted else next(own_prompts)

    for chat in chats(given.stream(0) if given else with_quotes(), GUESSING_UNTIL):
        guessed.append((chat, scorer.guess(engine.backend, scheme.drafter, chat, rng)))
        if sum(len(guesses) for _, guesses in guessed) >= SCORED_SLOTS:
            break
    for chat in chats(own_prompts, COUNTING_UNTIL):
        counter.add(chat)

    evidence = Evidence(counter.counts(), engine.config.vocab_size)
    sampling = engine.plan(Request(prompt="Hi")).sampling
    examples = [one for chat, guesses in guessed for one in scorer.examples(evidence, sampling, chat, guesses)]
    return DraftStatistics(evidence, scorer.fit(examples)) if examples else None
