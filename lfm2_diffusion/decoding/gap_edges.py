"""Token healing at both edges of a gap.

The text beside a gap was tokenised alone, but a model spells across the edges: `un___able` may be one token, and an
indent shares one with the line break before it. So a search goes by the model's tokens, from a little before the gap.
The gap's slots get only the text that is its own.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple, cast

from lfm2_diffusion.backends.passes import SampledToken
from lfm2_diffusion.decoding import healing
from lfm2_diffusion.decoding.canvas import Canvas
from lfm2_diffusion.structured.grammar import Grammar, GrammarMatcher

FOLLOWING_TOKENS = 16  # the most that may judge a filling


class PlannedGap(NamedTuple):
    slots: range  # the most that it may take
    min_tokens: int
    grammar: Grammar
    after: tuple[int | None, ...]  # what the model is shown of the rest, with a few masks for each gap
    heals: bool = False  # what stands before it is text, which may end inside a token
    is_middle: bool = False  # between a raw prompt and its suffix

    @property
    def following(self) -> list[int]:
        """Up to the next gap."""
        return cast(list[int], list(takewhile(lambda token: token is not None, self.after[:FOLLOWING_TOKENS])))


class Candidate(NamedTuple):
    gap: PlannedGap
    matcher: GrammarMatcher  # of the gap's own text
    owed: bytes  # what it has yet to write of the text that was taken back
    ids: tuple[int, ...] = ()  # the model's tokens
    logprob: float = 0.0  # of those
    samples: tuple[SampledToken, ...] = ()  # the gap's own
    is_bridged: bool = False  # its last token reaches into the following text

    @property
    def own_ids(self) -> list[int]:
        return [sample.id for sample in self.samples]

    @property
    def may_end(self) -> bool:
        if not self.samples:
            return not self.gap.min_tokens
        return self.matcher.is_whole and (len(self.samples) >= self.gap.min_tokens or not self.matcher.going_on)


class Ending(NamedTuple):
    candidate: Candidate  # its last token reaches into the following text, if there is any
    rest: list[int]  # of that text


class Edges:
    def __init__(self, gap: PlannedGap, before: list[int]) -> None:
        self.gap, self._vocabulary = gap, gap.grammar.vocabulary
        self._texts = self._vocabulary.texts
        self.taken_back = healing.taken_back(self._vocabulary.tokenizer, before) if gap.heals and gap.min_tokens else ()
        self.before = before[: len(before) - len(self.taken_back)]
        self.start = Candidate(gap, gap.grammar.start(), self.text_of(self.taken_back))
        self._following = list(takewhile(self._texts.__getitem__, gap.following))
        self.following_text = self.text_of(self._following)

    def text_of(self, ids: Sequence[int]) -> bytes:
        return b"".join(self._texts[token] for token in ids)

    def spelling(self, text: bytes) -> list[int]:
        return self._vocabulary.trie.tokenize_bytes(text)

    def going_on(self, candidate: Candidate) -> bytes | None:
        """The bitmask of the tokens to try next, if there are any. `after` has the last word."""
        if not (owed := candidate.owed):
            has_room = len(candidate.samples) < len(self.gap.slots) and not candidate.is_bridged
            return candidate.matcher.going_on if has_room else None
        tokens = self._vocabulary.beginning(owed)
        if not candidate.ids:  # only once, or else it could go on byte by byte
            tokens += self._vocabulary.starts_of(owed)
        return self._vocabulary.mask_of([*tokens, self.paying(candidate)])

    def paying(self, candidate: Candidate) -> int:
        """A token that writes only what is owed, so that no grammar can refuse it."""
        written = len(candidate.ids)
        is_on_course = candidate.ids == self.taken_back[:written]
        return self.taken_back[written] if is_on_course else self.spelling(candidate.owed)[0]

    def after(self, candidate: Candidate, sample: SampledToken, overlap: int = 0) -> Candidate | None:
        """None if the token does not fit. Its last `overlap` bytes are the following text's."""
        text, owed = self._texts[sample.id], candidate.owed
        text = text[: len(text) - overlap]
        if not (text.startswith(owed) or (owed.startswith(text) and not overlap)):
            return None
        own = [sample]
        if owed or overlap:  # the alternatives would hold fixed text too
            pieces = self.spelling(text[len(owed) :])
            own = [SampledToken(piece, 0.0 if place else sample.logprob) for place, piece in enumerate(pieces)]
        matcher: GrammarMatcher | None = candidate.matcher
        for piece in own:
            matcher = matcher and matcher.after(piece.id)
        if not matcher or len(samples := (*candidate.samples, *own)) > len(self.gap.slots):
            return None
        ids, logprob = (*candidate.ids, sample.id), candidate.logprob + sample.logprob
        return Candidate(self.gap, matcher, owed[len(text) :], ids, logprob, samples, bool(overlap))

    @cached_property
    def bridges(self) -> bytes:
        """The bitmask of the tokens that end with a start of the following text."""
        starts = (self.following_text[: size + 1] for size in range(len(self.following_text)))
        return self._vocabulary.mask_of([token for start in starts for token in self._vocabulary.ending_in(start)])

    def bridges_from(self, candidate: Candidate) -> bytes:
        if not candidate.owed:
            return self.bridges
        bits = int.from_bytes(self.bridges, "little") & int.from_bytes(self.going_on(candidate) or b"", "little")
        return bits.to_bytes(len(self.bridges), "little")

    def end_at(self, candidate: Candidate, logprob: float) -> Ending | None:
        """The following text goes on in its own tokens, of which the first has `logprob`."""
        if candidate.owed or not candidate.may_end:
            return None
        following = self.gap.following
        ended = candidate._replace(ids=(*candidate.ids, *following[:1]), logprob=candidate.logprob + logprob)
        return Ending(ended, following[1:])

    def end_across(self, candidate: Candidate, bridge: SampledToken) -> Ending | None:
        """Only if the tokenizer would end a token there, since the model expects no other spelling."""
        text = self._texts[bridge.id]
        for overlap in range(min(len(text), len(self.following_text)), 0, -1):
            if not text.endswith(self.following_text[:overlap]):
                continue
            first, *rest = self.spelling(text + self.following_text[overlap:])
            if first == bridge.id and (ended := self.after(candidate, bridge, overlap)) and ended.may_end:
                return Ending(ended, rest + self.gap.following[len(self._following) :])
        return None


def show(canvas: Canvas, gap: PlannedGap, guesses: Sequence[SampledToken]) -> None:
    shown = guesses[: len(gap.slots)]
    canvas.samples[gap.slots.start : gap.slots.stop] = [*shown, *[None] * (len(gap.slots) - len(shown))]


def settle(canvas: Canvas, gap: PlannedGap, samples: Sequence[SampledToken], is_last: bool = True) -> None:
    """Reveals those that are new. After the last of them, the gap's other slots stay unused."""
    for slot, sample in zip(gap.slots, samples, strict=False):
        if canvas.ids[slot] is None:
            canvas.reveal(slot, sample)
    for slot in gap.slots[len(samples) :] if is_last else ():
        canvas.leave_unused(slot)
