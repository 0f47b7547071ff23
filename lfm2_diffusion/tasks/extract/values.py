"""From a span to a number or a date. Where a text can be read in two ways, it is kept as it is."""

import re
import unicodedata
from bisect import bisect_right
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from functools import cache, cached_property
from typing import NamedTuple

import regex
from babel import dates, numbers
from dateutil import parser
from text_to_num import Token, find_numbers

from lfm2_diffusion.tasks.extract.fields import Scalar
from lfm2_diffusion.tasks.extract.spans import Span
from lfm2_diffusion.text.chat import clean

NUMBER_LOCALES = ("en", "de", "fr", "de_CH", "en_IN")  # between them, the usual ways to part digits
MONTH_LOCALES = ("en", "de", "es", "fr", "it", "nl", "pt")
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
MAX_EXACT = 2**53  # readers of JSON round a larger integer
MAX_FLOAT_DIGITS = 15

_NUMERAL = regex.compile(
    r"(?:(?<![\w)%])(?P<minus>[-\u2212]|(?i:minus ))\p{Sc}?)?"
    r"(?P<digits>(?:(?<![\w.])\.)?(?:\d{1,3}(?:[ \u00a0\u2009\u202f]\d{3}(?!\d))+|\d+)(?:[.,'\u2019]\d+)*)"
    r"(?P<exponent>[eE][-+]?\d{1,2}\b)?(?P<unsure> ?\p{No}|(?:[kKmMB]|bn|mn)\b| (?:bn|mn|Mio|Mrd)\b)?"
    rf"(?: (?P<scale>(?i:{'|'.join(SCALES)}))\b)?"
)
_MONEY = regex.compile(r"[$£¥₹]|\b(?:USD|GBP|dollars?|pounds?)\b", regex.IGNORECASE)  # written with a decimal point
_PART = re.compile(r"\b(?:half|quarters?|thirds?|dozen)\b", re.IGNORECASE)
_DATE_START, _DATE_END = regex.compile(r"(?r)(?:\d+[-./])*"), re.compile(r"(?:[-./]\d+)*(?:,? \d{4}\b(?![-.,:/]\d))?")
_YEAR = re.compile(r"(?<!\d)[12]\d{3}(?!\d)")
_WORD_START = re.compile(r"\b\w")
NEARBY = 12  # characters
MAX_YEARS = 8  # places at which an example's date is looked for


class Value(NamedTuple):
    value: str | int | float
    span: Span
    doubt: str = ""  # why the text was kept


class Converter:
    def __init__(self, text: str) -> None:
        self._text = text

    def can_be(self, kind: Scalar, span: Span) -> bool:
        return kind not in ("number", "integer") or bool(self._numerals_in(span))

    def value(self, kind: Scalar, span: Span) -> Value:
        """Of a span that `can_be` one. Its own may differ: a number's is without the unit."""
        if kind == "date":
            return self._date(span)
        return self._number(span, kind == "integer") if kind in ("number", "integer") else self._kept(span)

    def written(self, kind: Scalar, value: object) -> str | None:
        """How the text spells that number or date, if it does."""
        if kind == "date":
            years = [one for one in _YEAR.finditer(self._text) if one[0] == str(value)[:4]][:MAX_YEARS]
            spans = [
                Span(word.start(), year.end())
                for year in years
                for word in [*_WORD_START.finditer(self._text, max(year.start() - 3 * NEARBY, 0), year.end())][::-1]
            ]
        else:
            spans = [span for span, _ in self.numerals] if kind != "string" and not isinstance(value, str) else []
        found = (self.value(kind, span) for span in spans)
        return next((self._text[slice(*one.span)] for one in found if one.value == value), None)

    def _kept(self, span: Span, doubt: str = "") -> Value:
        return Value(self._text[span.start : span.stop], span, doubt)

    @cached_property
    def numerals(self) -> list[tuple[Span, "regex.Match[str] | Decimal"]]:
        """In digits, or in English words."""
        in_digits = [(Span(*found.span()), found) for found in _NUMERAL.finditer(self._text)]
        hidden = _NUMERAL.sub(lambda found: "#" * len(found[0]), self._text)
        words = list(re.finditer(r"[^\W\d_]+|[^\s-]", hidden))
        in_words = [
            (Span(words[one.start].start(), words[one.end - 1].end()), Decimal(str(one.value)))
            for one in find_numbers([_Word(word[0].lower()) for word in words], "en", 0)
        ]
        return sorted([*in_digits, *in_words], key=lambda numeral: numeral[0])

    def _numerals_in(self, span: Span) -> list[tuple[Span, "regex.Match[str] | Decimal"]]:
        first = bisect_right(self.numerals, span.start, key=lambda numeral: numeral[0].stop)
        return [numeral for numeral in self.numerals[first : first + 2] if numeral[0].overlaps(span)]

    def _number(self, span: Span, is_integer: bool) -> Value:
        (place, numeral), *others = self._numerals_in(span)
        if others:
            return self._kept(span, "It has more than one number.")
        around = self._text[max(place.start - NEARBY, 0) : place.stop + NEARBY]
        if isinstance(numeral, Decimal):
            if _PART.search(around):
                return self._kept(span, "It is a number in words that cannot be read surely.")
            readings = {-numeral if self._text[: place.start].lower().endswith("minus ") else numeral}
        elif numeral["unsure"]:
            return self._kept(place, f"The {numeral['unsure'].strip()} may change the number.")
        elif (
            " " in numeral["digits"] and not span.start <= numeral.start("digits") < numeral.end("digits") <= span.stop
        ):
            return self._kept(place, "It may be one number or two.")
        else:
            readings = _readings(numeral, is_money=bool(_MONEY.search(around)))
        if not readings:
            return self._kept(place, "Its digits are not grouped as a number's are.")
        if is_integer and not (readings := {one for one in readings if one == one.to_integral_value()}):
            return self._kept(place, "It is not a whole number.")
        if len(readings) > 1:
            return self._kept(place, f"It may be {' or '.join(f'{one.normalize():f}' for one in sorted(readings))}.")
        [number] = readings
        is_whole = number == number.to_integral_value()
        if abs(number) > MAX_EXACT or (not is_whole and len(number.normalize().as_tuple().digits) > MAX_FLOAT_DIGITS):
            return self._kept(place, "It has more digits than a number in JSON keeps.")
        return Value(int(number) if is_whole else float(number), place)

    def _date(self, span: Span) -> Value:
        before, after = _DATE_START.match(self._text, 0, span.start), _DATE_END.match(self._text, span.stop)
        assert before and after
        has_year = _YEAR.search(self._text, before.start(), span.stop)
        stop = after.end() if not (has_year and " " in after[0]) else span.stop
        span = Span(before.start() if self._text[span.start].isdigit() else span.start, stop)
        text = " ".join(clean(self._text[span.start : span.stop]).split())
        text = re.sub(r"(?<=\d)(?:er|º|\.(?= ))|(?<=[^\W\d])\.", "", text)  # 1er, 3. and Sept.
        orders = (False,) if re.match(r"\D*\d{4}", text) else (False, True)
        by_order = [{_date_in(text, day_first, filler) for filler in _FILLERS} for day_first in orders]
        if not (readings := sorted({day for days in by_order for day in days if day})):
            return self._kept(span, "It is not a day of the calendar, or it depends on when the text was written.")
        if any(len(days) > 1 for days in by_order):
            return self._kept(span, "It lacks a year, a month or a day.")
        if any(str(day.year) not in text for day in readings):
            return self._kept(span, "Its year has no century.")
        if len(readings) > 1:
            return self._kept(span, f"It may be {' or '.join(map(date.isoformat, readings))}.")
        return Value(readings[0].isoformat(), span)


class _Word(Token):  # type: ignore[misc]
    def __init__(self, text: str) -> None:
        self._text = text

    def text(self) -> str:
        return self._text


def _readings(numeral: "regex.Match[str]", is_money: bool) -> set[Decimal]:
    digits = "".join(str(unicodedata.digit(one, one)) for one in numeral["digits"])
    readings = set()
    for locale in NUMBER_LOCALES:
        group = numbers.get_group_symbol(locale)
        spelt = re.sub(r"\s" if group.isspace() else "['\u2019]" if group in "'\u2019" else "$^", group, digits)
        with suppress(ValueError, ArithmeticError):
            if not re.search(r"\s", spelt) or group.isspace():
                readings.add(numbers.parse_decimal(spelt, locale, strict=True))
    if is_money and len(readings) > 1 and "," in digits:
        readings = {max(readings)}
    factor = Decimal(f"{'-' if numeral['minus'] else ''}1{numeral['exponent'] or ''}")
    return {one * factor * SCALES.get((numeral["scale"] or "").lower(), 1) for one in readings}


# They stand in for what a text leaves out. Both are in leap years and in months of 31 days.
_FILLERS = (datetime(2000, 1, 1), datetime(2004, 3, 2))


def _date_in(text: str, day_first: bool, filler: datetime) -> date | None:
    try:
        return parser.parse(text, _date_words(), dayfirst=day_first, default=filler, ignoretz=True).date()
    except (ValueError, ArithmeticError):
        return None


@cache
def _date_words() -> parser.parserinfo:
    names = [dates.get_month_names(width, locale=one) for one in MONTH_LOCALES for width in ("wide", "abbreviated")]
    months = [tuple({one[month].rstrip(".") for one in names}) for month in range(1, 13)]

    class Words(parser.parserinfo):
        JUMP = [*parser.parserinfo.JUMP, "the", "de", "del", "le", "den"]  # noqa: RUF012
        MONTHS = [(*usual, *more) for usual, more in zip(parser.parserinfo.MONTHS, months, strict=True)]  # noqa: RUF012

    return Words()
