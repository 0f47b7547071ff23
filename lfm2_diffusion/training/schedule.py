"""One run of training, which keeps to its time: rounds of writing chats and learning from them."""

import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lfm2_diffusion.models.conversion import Conversion
from lfm2_diffusion.training.chats import Author, Chat
from lfm2_diffusion.training.folder import Folder, Record
from lfm2_diffusion.training.prompts import Asked, Prompts
from lfm2_diffusion.training.resources import Resources
from lfm2_diffusion.training.trainer import PIECES, Piece, Score, Trainer

WARM_UP_STEPS = 8
SETTLING_STEPS = 50  # after so many, the rate falls as the root of the steps: a short run needs a high one
DECAY_SHARE = 0.6  # of the time: its last part, in which the rate falls to 0
SCORES, LONGEST_UNSAVED_SECONDS = 10, 300.0  # in a run; that a kill can lose
HELD_OUT_ROWS = 48  # of each held-out chat
ANSWER_TOKENS = 96  # of an average answer
FIRST_ROUND_TOKENS = 1024  # rounds begin small, until their cost is known
ROWS_PER_TOKEN = 4.5  # what a token of a round costs at first guess, in prefilled rows
REPORT_ROWS, REPORT_SHARE = 6000, 0.2  # what calibrating and timing the result cost likewise; at most


class Status(NamedTuple):
    seconds: float  # of all runs
    slots: int
    score: Score | None = None  # only when it is new
    is_best: bool = False
    stage: str = "Training"


@dataclass
class Clock:
    """It counts the time of earlier runs too."""

    allowed: float
    earlier: float

    def __post_init__(self) -> None:
        self._began = time.monotonic()

    @property
    def spent(self) -> float:
        return self.earlier + time.monotonic() - self._began

    @property
    def deadline(self) -> float:
        return self._began + self.allowed - self.earlier


@dataclass
class Training:
    author: Author
    prompts: Prompts
    trainer: Trainer
    converted: Conversion
    folder: Folder
    record: Record
    resources: Resources
    round_tokens: int
    clock: Clock
    tell: Callable[[Status], None]
    count: Callable[[Chat], None]
    drafts_share: float

    def run(self) -> None:
        """Leaves a little of the time for the drafts and the report."""
        row_seconds = self._hold_out()
        for_report = min(REPORT_ROWS * row_seconds, REPORT_SHARE * self.clock.allowed)
        self._stop = (1 - self.drafts_share) * self.clock.allowed - for_report
        self._steps, token_seconds, most = 0, ROWS_PER_TOKEN * row_seconds, min(FIRST_ROUND_TOKENS, self.round_tokens)
        rng, asked = random.Random(self.record.chats), self.prompts.stream(self.record.chats)
        while (began := self.clock.spent) < self._stop:
            tokens = self._round(asked, min(most, (self._stop - began) / token_seconds), rng)
            token_seconds, most = (self.clock.spent - began) / tokens, min(2 * most, self.round_tokens)
        self._score()

    def _hold_out(self) -> float:
        """Returns the seconds that a row takes without gradients."""
        rng = random.Random(0)
        chats, began = list(self.author(self.prompts.held_out, rng, is_short=True)), self.clock.spent
        self._held_out = [self.trainer.pieces(chat, HELD_OUT_ROWS, rng)[0] for chat in chats]
        self.record.best_loss = None  # another machine writes other held-out chats, so the best is scored again
        self._score()
        return (self.clock.spent - began) / sum(piece.cached + piece.rows for piece in self._held_out)

    def _round(self, asked: Iterator[Asked], tokens: float, rng: random.Random) -> int:
        """Writes chats of about so many tokens, and learns from each block of them once. Returns their true number."""
        pieces: list[Piece] = []
        written = 0

        def wanted() -> Iterator[Asked]:
            planned = 0
            while not planned or (planned < tokens and self.clock.spent < self._stop):
                yield (one := next(asked))
                planned += len(one.ids) + ANSWER_TOKENS

        for chat in self.author(wanted(), rng):
            pieces += self.trainer.pieces(chat, self.resources.step_rows // PIECES, rng)
            self.count(chat)
            written, self.record.chats = written + len(chat.ids), self.record.chats + 1
            self.tell(Status(self.clock.spent, self.record.slots))
            if self.clock.spent >= self._stop:
                return written
        for step in self.trainer.steps(pieces, rng):
            if (spent := self.clock.spent) >= self._stop:
                break
            self.trainer.learn(step, self._next_rate(spent))
            self.record.slots += sum(piece.rows for piece in step.pieces)
            self.tell(Status(self.clock.spent, self.record.slots))
            if self._next_score <= self.clock.spent < self._stop:
                self._score()
        return written

    def _next_rate(self, spent: float) -> float:
        """Each run warms up, as the optimiser's momentum is not kept."""
        self._steps, self.record.steps = self._steps + 1, self.record.steps + 1
        settled = math.sqrt(min(SETTLING_STEPS / self.record.steps, 1))
        return (
            self.trainer.peak_rate
            * settled
            * min(self._steps / WARM_UP_STEPS, 1, (1 - spent / self._stop) / DECAY_SHARE)
        )

    def _score(self) -> None:
        """Keeps the adapter if it is the best so far."""
        record, score = self.record, self.trainer.score(self._held_out)
        if is_best := record.best_loss is None or score.loss < record.best_loss:
            self.folder.save_adapter(self.trainer.adapter, self.converted)
            record.best_loss = score.loss
        record.seconds = self.clock.spent
        self.folder.save_record(record)
        self._next_score = record.seconds + min(self.clock.allowed / SCORES, LONGEST_UNSAVED_SECONDS)
        self.tell(Status(record.seconds, record.slots, score, is_best))
