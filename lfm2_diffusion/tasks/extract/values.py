"""From a span to a number or a date. It fails closed: what is not wholly understood stays text, with the reason."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property

from babel import Locale

from lfm2_diffusion.tasks.extract.amounts import read_amounts
from lfm2_diffusion.tasks.extract.dates import read_dates, with_weekdays, without_times
from lfm2_diffusion.tasks.extract.fields import Scalar
from lfm2_diffusion.tasks.extract.spans import Span, Value

NO_DATE = "It is not written as a day, a month and a year, and may depend on when the text was written."


class Converter:
    """Amounts and dates are read from the whole text, so a span that cuts one short still gives all of it."""

    def __init__(self, text: str, locale: str | None = None) -> None:
        self._text, self._locale = text, Locale.parse(locale) if locale else None

    def can_be(self, kind: Scalar, span: Span) -> bool:
        return kind not in ("number", "integer") or bool(_overlapping(self._all(kind), span))

    def value(self, kind: Scalar, span: Span) -> Value:
        """Of a span that `can_be` one. Its own may differ: a number's is without the unit."""
        if kind not in ("number", "integer", "date"):
            return self._kept(span)
        match _overlapping(self._all(kind), span):
            case []:
                return self._kept(span, NO_DATE)
            case [found]:
                rest = f"{self._text[span.start : found.span.start]} {self._text[found.span.stop : span.stop]}"
                if kind == "date" and not found.doubt and read_amounts(without_times(rest), self._locale, False):
                    return self._kept(span, "It has a number beside the date.")
                return found
        return self._kept(span, f"It has more than one {'date' if kind == 'date' else 'number'}.")

    def whole(self, span: Span) -> Span:
        """A model leaves out a date's day of the week, and then gives that to another field."""
        return self._with_weekdays.get(span, span)

    def written(self, kind: Scalar, value: object) -> str | None:
        """How the text spells that number or date, if it does. A table gives a number as text."""
        same = (one for one in self._all(kind) if not one.doubt and is_same(one.value, value))
        return next((self._text[slice(*one.span)] for one in same), None)

    def _kept(self, span: Span, doubt: str = "") -> Value:
        return Value(self._text[span.start : span.stop], span, doubt)

    def _all(self, kind: Scalar) -> Sequence[Value]:
        return getattr(self, f"_{kind}s", ())

    @cached_property
    def _numbers(self) -> Sequence[Value]:
        return read_amounts(self._text, self._locale, is_integer=False)

    @cached_property
    def _integers(self) -> Sequence[Value]:
        return read_amounts(self._text, self._locale, is_integer=True)

    @cached_property
    def _with_weekdays(self) -> dict[Span, Span]:
        return with_weekdays(self._text, self._locale)

    @cached_property
    def _dates(self) -> Sequence[Value]:
        return read_dates(self._text, self._locale)


def is_same(value: object, given: object) -> bool:
    try:
        return str(value) == str(given).strip() or float(str(value)) == float(str(given))
    except ValueError:
        return False


def _overlapping(values: Sequence[Value], span: Span) -> list[Value]:
    """The first two."""
    first = bisect_right(values, span.start, key=lambda value: value.span.stop)
    return [value for value in values[first : first + 2] if value.span.overlaps(span)]
