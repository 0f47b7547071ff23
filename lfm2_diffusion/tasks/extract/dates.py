"""The dates of a text. One is converted only if its day, its month and its year are all written, and read one way.

The names of the months and the order of a locale are CLDR's, through Babel.
"""

import unicodedata
from collections import defaultdict
from contextlib import suppress
from datetime import date
from functools import lru_cache
from typing import NamedTuple

import regex
from babel import Locale, dates

from lfm2_diffusion.tasks.extract.spans import UNSPACED, Span, Value

LANGUAGES = ("en", "en_GB", "de", "es", "fr", "it", "nl", "pt")  # whose names are always known
# A year of two digits is this century's up to a little ahead, and the last one's from far ahead.
YEARS_AHEAD, YEARS_TO_LAST_CENTURY = 5, 40

_DASH, _SCRIPTS = "[-\u2013\u2014]", rf"{UNSPACED}\p{{Hangul}}"
_DAY = r"(?P<d>\d\d?)(?:st|nd|rd|th|er|\.?º|\.)?"
_DAYS = rf"{_DAY}(?: ?{_DASH} ?{_DAY})?"
_MONTH, _YEAR = r"(?P<name>\L<months>)\.?", r"(?P<y>[12]\d{3})"
_FORMS = (
    r"(?P<y>\d{4})(?P<mark>[-/]|\. ?)(?P<m>\d\d?)(?P=mark)(?P<d>\d\d?)",
    r"(?P<y>\d{4}) ?[年년] ?(?P<m>\d\d?) ?[月월] ?(?P<d>\d\d?) ?[日일号]",
    r"(?P<n>\d\d?)(?P<mark>[-/]|\. ?)(?P<n>\d\d?)(?P=mark)(?P<n>\d{4}|\d\d?)",
    rf"(?P<d>\d\d?)(?P<mark>[-/]?){_MONTH}(?P=mark)(?P<y>\d{{4}}|(?<=[-/])\d\d)",
    rf"{_DAYS}\s(?:of\s|de\s)?{_MONTH}(?:(?:\sdel?|(?P<comma>,))?\s{_YEAR})?",
    rf"{_MONTH}\s(?:the\s)?{_DAYS}(?:(?:(?P<comma>,)\s?|\s){_YEAR})?",
    rf"{_MONTH},?\s(?:of\s|de\s)?{_YEAR}",
)
_TIME = regex.compile(r"(?i)T?\d\d?(?:[:.h]\d\d){1,2}(?:[.+-]\d[\d:]*)*|\d\d? ?(?:[ap]\.?m|h|uhr|o'clock)\b")
_JOINED = regex.compile(r"(?<=\d[-/.:])|(?=[-/.:,]\d(?!\d?:))")
_NEXT_WORD = regex.compile(r"[ \u00a0](\p{L}+)(?![\p{L} ]{0,20}:)")  # unless it begins a heading such as "Total:"
_HOURS = ("h", "hrs", "hours", "uhr", "bc", "bce", "utc", "gmt")
_LINKS = regex.compile(r"(?i)a[st]|and|but|by|for|from|i[ns]|o[nr]|to|until|was|when|with")


class Names(NamedTuple):
    pattern: "regex.Pattern[str]"
    months: dict[str, set[int]]
    weekdays: dict[str, set[int]]


def read_dates(text: str, locale: Locale | None) -> list[Value]:
    """In their order. One that stays text has its reason."""
    names = _names(locale)
    found = [(one, _readings(one, names, locale)) for one in names.pattern.finditer(text)]
    shown = {order for one, readings in found if one["n"] and len(readings) == 1 for order in readings}
    order = _order_of(locale) if locale else shown.pop() if len(shown) == 1 else ""
    values = []
    for one, readings in found:
        days = sorted({readings[order]} if order in readings else set(readings.values()))
        doubt = _doubt(one, days, names)
        values.append(Value(one["date"] if doubt else days[0].isoformat(), Span(*one.span("date")), doubt))
    return values


def with_weekdays(text: str, locale: Locale | None) -> dict[Span, Span]:
    """By date that follows a day of the week, the two together."""
    found = _names(locale).pattern.finditer(text)
    return {Span(*one.span("date")): Span(*one.span()) for one in found if one["weekday"]}


def without_times(text: str) -> str:
    return _TIME.sub(" ", text)


def _readings(found: "regex.Match[str]", names: Names, locale: Locale | None) -> dict[str, date]:
    """The days of the calendar that it may be, by the order of its parts."""
    if not (numerals := found.captures("n")):
        months = names.months.get(_key(found["name"]), ()) if found["name"] else [int(found["m"])]
        parts = {f"month {month}": (found["y"], str(month), found["d"]) for month in months}
    else:
        first, second, last = numerals
        parts = {"dmy": (last, second, first), "mdy": (last, first, second)}
        # English and its neighbours do not put a short year first, where a slash or a bare dot parts the numbers.
        is_western = found["mark"] in ("/", ".") and not regex.search(f"[{_SCRIPTS}]", found.string, endpos=1000)
        if len(last) < 4 and (_order_of(locale) == "ymd" if locale else not is_western):
            parts["ymd"] = (first, second, last)
    readings = {}
    for order, (year, month, day) in parts.items():
        with suppress(ValueError):
            if year and day and len(year) > 1:
                readings[order] = date(_whole_year(year), int(month), int(day))
    return readings


def _whole_year(digits: str) -> int:
    if len(digits) == 4:
        return int(digits)
    return 2000 + int(digits) - 100 * (2000 + int(digits) >= date.today().year + YEARS_TO_LAST_CENTURY)


def _doubt(found: "regex.Match[str]", days: list[date], names: Names) -> str:
    """Empty if it is the one day."""
    text, (start, stop) = found.string, found.span("date")
    if len(found.captures("d")) > 1:
        return "It is a range of days."
    if found["name"] and not (found["y"] and found["d"]):
        return f"It lacks a {'day' if found['y'] else 'year'}."
    if not days:
        return "It is not a day of the calendar."
    if _JOINED.match(text, start) or _JOINED.match(text, stop):
        return "It is joined to another number."
    if len(days) > 1:
        return f"It may be {' or '.join(map(date.isoformat, days))}. A locale would settle it."
    [day], has_century = days, any(len(one) == 4 for one in found.captures("y") + found.captures("n"))
    if not has_century and day.year > date.today().year + YEARS_AHEAD:
        return "Its year has no century."
    if not 1000 <= day.year < 2400:
        return "Its year may be of another calendar."
    if found["name"] and (word := _NEXT_WORD.match(text, stop)) and not _LINKS.fullmatch(word[1]):
        begins_a_clause = found["comma"] and (word[1][0].isupper() or day.year % 100 == 0)
        if begins_a_clause or word[1].lower() in _HOURS or not 1900 <= day.year < 2100:
            return f"It lacks a year, if the {day.year} belongs to “{word[1]}”."
    if found["weekday"] and day.weekday() not in names.weekdays.get(_key(found["weekday"]), ()):
        return f"{day} is not a {found['weekday']}."
    return ""


def _order_of(locale: Locale) -> str:
    return "".join(dict.fromkeys(regex.findall("[dmy]", dates.get_date_format("short", locale).pattern.lower())))


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).rstrip(".").casefold()


@lru_cache(maxsize=16)
def _names(locale: Locale | None) -> Names:
    months, weekdays = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
    for one in (*LANGUAGES, locale or "en"):
        for number, name in (
            *dates.get_month_names(locale=one).items(),
            *Locale.parse(one).months["format"]["abbreviated"].items(),
        ):
            if not name[0].isdigit():
                months[_key(name)].add(number)
        for width in ("wide", "abbreviated") if one == "en" else ("wide",):
            for number, name in dates.get_day_names(width, locale=one).items():
                weekdays[_key(name)].add(number)
    edge = rf"[\w--[{_SCRIPTS}]]"
    pattern = regex.compile(
        rf"(?iV1)(?<!{edge}|\p{{Sc}})(?:(?P<weekday>\L<weekdays>)\.?,?\s(?:the\s|den\s|le\s)?)?"
        rf"(?P<date>{'|'.join(_FORMS)})(?:(?=T\d)|(?!{edge}))",
        months=[unicodedata.normalize(form, name) for name in months for form in ("NFC", "NFD")],
        weekdays=[*weekdays],
    )
    return Names(pattern, dict(months), dict(weekdays))
