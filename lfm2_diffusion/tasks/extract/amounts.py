"""The numbers of a text. One is converted only if its sign, its scale and both of its neighbours are understood.

The notations, the currencies and the scale words of other languages are CLDR's, through Babel.
"""

import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cache
from typing import NamedTuple

import regex
from babel import Locale, numbers
from text_to_num import Token, find_numbers

from lfm2_diffusion.tasks.extract.spans import UNSPACED, Span, Value

MAX_EXACT = 2**53  # readers of JSON round a larger integer
MAX_FLOAT_DIGITS, MAX_CHARACTERS = 15, 64
NOTATIONS = ("en", "en_IN", "de")  # with spaces or apostrophes for their groups, they cover the others
WORD_LANGUAGES = ("de", "en", "es", "fr", "it", "nl", "pt")  # that text2num reads
SCALE_LANGUAGES = "ar bn cs da de el en_IN es fa fi fr he hi hu id it ja ko nb nl pl pt ro ru sv th tr uk vi zh zh_Hant"

SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
SCALES |= {"billion": 10**9, "trillion": 10**12}
MONEY_SCALES = {"k": 10**3, "m": 10**6, "mm": 10**6, "mn": 10**6, "b": 10**9, "bn": 10**9}
UNITS = "% ° °C °F º st nd rd th x pcs kg g mg lb lbs oz km cm mm ft ml h hr hrs min s ms KB MB GB TB W kW kWh V mph px"
CURRENCY_WORDS = r"kr\.?|Rs\.?|Rp|RM|Ft|zł|Kč|(?i:euros?|dollars?|pounds?|eur|usd|gbp)"

_SPACE, _MINUS = "[ \u00a0\u2009\u202f]", "[-\u2212\u2013]"
_SCRIPTS = rf"{UNSPACED}\p{{Hangul}}"  # whose words touch a number
_DIGITS = regex.compile(
    rf"(?:(?<![\w.])\.)?(?:\d{{1,3}}(?:{_SPACE}\d{{3}}(?!\d))+|\d+)(?:[.,'\u2019\u066b\u066c]\d+)*"
    r"(?P<exponent>[eE][-+]?\d{1,2}\b)?"
)
_OPENS = regex.compile(rf"(?<=^|[\s\ufeff{_SCRIPTS}]|\bNo\.|(?<!\d)[(\[\"'“‘«=~≈@#*|;:,、。：（，])")  # noqa: RUF001
_CLOSES = regex.compile(rf"$|[\s{_SCRIPTS}]|[-/]\p{{L}}|[.,;:!?)\]\"'”’»*|、。）](?!\d)|，(?!\d)")  # noqa: RUF001
_LOOSE_SIGN = regex.compile(
    rf"(?r)(?:{_MINUS}{_SPACE}+|(?<!\w){_MINUS}\p{{L}}{{1,4}}\.?{_SPACE}?|\b(?i:moins|menos|meno|minus){_SPACE})"
)
_PART_BEFORE = regex.compile(r"(?ri)\b(?:half|quarters?|thirds?)(?: of)?(?: an?)? ")
_BULLET = regex.compile(r"(?m)^[ \t]*[-\u2013] +")
_ENGLISH = regex.compile(r"(?i)\b(?:the|and|with|are|have|this|that|were|from|your?|please)\b")


class Numeral(NamedTuple):
    span: Span
    readings: Mapping[str, Decimal]  # by decimal mark
    before: "regex.Match[str]"  # its sign and currency
    after: "regex.Match[str]"  # its scale and unit

    @property
    def is_money(self) -> bool:
        return bool(self.before["currency"] or self.after["currency"])


class Patterns(NamedTuple):
    before: "regex.Pattern[str]"
    after: "regex.Pattern[str]"
    changes: "regex.Pattern[str]"  # what may change the number that it follows


def read_amounts(text: str, locale: Locale | None, is_integer: bool) -> list[Value]:
    """In their order. One that stays text has its reason."""
    patterns, numerals = _patterns(), list[Numeral]()
    for span, readings in sorted(_numerals(text, locale), key=lambda found: found[0]):
        if not numerals or numerals[-1].after.end() <= span.start:  # or else it is the last one's scale
            before, after = patterns.before.match(text, 0, span.start), patterns.after.match(text, span.stop)
            assert before and after
            numerals.append(Numeral(span, readings, before, after))
    marks = {mark for one in numerals if one.is_money and len(one.readings) == 1 for mark in one.readings}
    mark = numbers.get_decimal_symbol(locale) if locale else marks.pop() if len(marks) == 1 else ""
    bullets = {found.end() for found in _BULLET.finditer(text)}
    favours_english, values = is_integer or bool(_ENGLISH.search(text)), list[Value]()
    for place, numeral in enumerate(numerals):
        neighbours = numerals[max(place - 1, 0) : place + 2]
        try:
            _check_surroundings(text, numeral, is_integer, len(bullets) > 1 and numeral.span.start in bullets)
            if any(map(_run_together, neighbours, neighbours[1:])):
                raise ValueError("It may be one number with the one beside it.")
            value = _value(_reading(text, numeral, mark, favours_english) * _factor(numeral), is_integer)
            start = numeral.before.start() if numeral.before["sign"] else numeral.span.start
            values.append(Value(value, Span(start, max(numeral.after.end("scale"), numeral.span.stop))))
        except ValueError as doubt:
            start = max(numeral.before.start(), values[-1].span.stop if values else 0)
            change = patterns.changes.match(text, numeral.after.end())
            stop = max(change.end("word") if change else 0, numeral.after.end())
            stop = min(stop, numerals[place + 1].before.start()) if numerals[place + 1 :] else stop
            span = Span(min(start, numeral.span.start), max(stop, numeral.span.stop))
            values.append(Value(text[span.start : span.stop], span, str(doubt)))
    return values


def _numerals(text: str, locale: Locale | None) -> Iterator[tuple[Span, Mapping[str, Decimal]]]:
    for found in _DIGITS.finditer(text):
        digits, exponent = found[0].removesuffix(found["exponent"] or ""), Decimal(f"1{found['exponent'] or ''}")
        readings = _readings(digits) if len(digits) <= MAX_CHARACTERS else {}
        yield Span(*found.span()), {mark: number * exponent for mark, number in readings.items()}
    words = list(regex.finditer(r"\p{L}+|[^\s-]", text))
    language = locale.language if locale and locale.language in WORD_LANGUAGES else "en"
    for one in find_numbers([_Word(word[0].lower()) for word in words], language, 0):
        span = Span(words[one.start].start(), words[one.end - 1].end())
        if not one.is_ordinal and text[span.start : span.stop].lower() not in ("o", "oh"):
            yield span, dict.fromkeys(".,", Decimal(str(one.value)))


def _readings(digits: str) -> dict[str, Decimal]:
    digits = "".join(str(unicodedata.digit(one, one)) for one in digits).translate({0x66B: ".", 0x66C: "'"})
    if digits.isdigit():
        return dict.fromkeys(".,", Decimal(digits))
    readings = {}
    for locale in NOTATIONS:
        group = numbers.get_group_symbol(locale)
        spelt = regex.sub(r"[\s'\u2019]", group, digits)
        with suppress(ValueError, ArithmeticError):
            if spelt == digits or group not in digits:
                readings[numbers.get_decimal_symbol(locale)] = numbers.parse_decimal(spelt, locale, strict=True)
    return readings


def _check_surroundings(text: str, numeral: Numeral, is_integer: bool, is_bulleted: bool) -> None:
    """Raises `ValueError` with the doubt, as the functions below do."""
    before, (start, stop) = numeral.before, (numeral.before.start(), numeral.after.end())
    signs, scale = before.captures("sign"), (numeral.after["scale"] or "").lower()
    if change := _patterns().changes.match(text, stop):
        raise ValueError(f"The “{change[0].strip()}” after it may change the number.")
    if scale in MONEY_SCALES and not numeral.is_money and numeral.after["scale"] != "mm":
        raise ValueError(f"The {numeral.after['scale']} may change the number, or be its unit.")
    if not _OPENS.match(text, start) or len(signs) > 1 or (signs and text.endswith((":", "="), 0, start)):
        raise ValueError(f"The “{text[max(start - 1, 0) : before.end()].strip()}” before it may change its meaning.")
    if not _CLOSES.match(text, stop):
        raise ValueError(f"The “{text[stop]}” after it may change the number.")
    if (loose := _LOOSE_SIGN.match(text, 0, start)) and (numeral.is_money or not is_bulleted):
        raise ValueError(f"The “{loose[0].strip()}” before it may be its sign.")
    if part := _PART_BEFORE.match(text, 0, start):
        raise ValueError(f"The “{part[0].strip()}” before it may change the number.")
    is_count = is_integer and text[start:stop].isdigit() and not regex.match(r"\p{Sc}", text[start - 2 : start])
    if text.endswith("(", 0, start) and text.startswith(")", stop) and not is_count:
        raise ValueError("Its brackets may mean that it is negative.")
    if " " in (digits := text[slice(*numeral.span)]) and digits[0].isdigit() and not numeral.is_money:
        raise ValueError("It may be one number or two.")


def _run_together(one: Numeral, other: Numeral) -> bool:
    """As in "5 ft 10", "12 euros 50", "1 1/2", "seven thirty" and "10 minus 5"."""
    text = one.after.string
    if between := text[one.after.end() : other.before.start()].removesuffix(" "):
        return bool(_patterns().changes.fullmatch(between))
    goes_on = one.after["scale"] or one.after["unit"] or one.after["currency"]
    is_spelt = text[one.span.start].isalpha() and text[other.span.start].isalpha()
    return bool(goes_on or is_spelt or other.before[0].endswith("minus ") or text.startswith("/", other.span.stop))


def _reading(text: str, numeral: Numeral, mark: str, favours_english: bool) -> Decimal:
    """`mark` is the locale's decimal mark, or that of the text's other sums of money."""
    if not (readings := sorted(set(numeral.readings.values()))):
        raise ValueError("Its digits are not grouped as a number's are.")
    if len(readings) == 1 or mark in numeral.readings:
        return numeral.readings.get(mark, readings[0])
    currency = numeral.before["currency"] or numeral.after["currency"] or ""
    has_mills = numbers.get_currency_precision(currency) == 3
    is_english = favours_english or numeral.before[0][-1:] in [*"$£€¥₹"] or currency in ("USD", "GBP")
    if "," in text[slice(*numeral.span)] and is_english and not has_mills and not numeral.after["scale"]:
        return numeral.readings["."]
    raise ValueError(f"It may be {' or '.join(f'{one.normalize():f}' for one in readings)}. A locale would settle it.")


def _factor(numeral: Numeral) -> int:
    scale, sign = (numeral.after["scale"] or "").lower(), -1 if numeral.before["sign"] not in (None, "+") else 1
    return sign * (MONEY_SCALES.get(scale, 0) * numeral.is_money or SCALES.get(scale.removesuffix("s"), 1))


def _value(number: Decimal, is_integer: bool) -> int | float:
    is_whole = number == number.to_integral_value()
    if is_integer and not is_whole:
        raise ValueError("It is not a whole number.")
    if abs(number) > MAX_EXACT or (not is_whole and len(number.normalize().as_tuple().digits) > MAX_FLOAT_DIGITS):
        raise ValueError("It has more digits than a number in JSON keeps.")
    return int(number) if is_whole else float(number)


class _Word(Token):  # type: ignore[misc]
    def __init__(self, text: str) -> None:
        self._text = text

    def text(self) -> str:
        return self._text


@cache
def _patterns() -> Patterns:
    codes = "|".join(sorted(numbers.list_currencies()))
    currency = rf"(?:(?<!\p{{L}})[A-Z]{{1,3}})?(?!¢)\p{{Sc}}[A-Z]{{0,2}}|(?<!\p{{L}})(?:{codes}|{CURRENCY_WORDS})"
    scale = rf"(?i:(?:{'|'.join(SCALES)})s?|{'|'.join(MONEY_SCALES)})\b"
    compact = (
        regex.sub(r"[0'.\s\u200f]+", " ", pattern.pattern.partition(";")[0]).strip().casefold()
        for language in SCALE_LANGUAGES.split()
        for form in Locale.parse(language).compact_decimal_formats.values()
        for by_size in form.values()
        for pattern in by_size.values()
    )
    foreign = set(compact) - {"", "bill"}
    changing = "grand|lacs?|tn|cr|dr|md|cents?|pence|p|c|below|half|halves|thirds?|quarters?|(?:fif|ten|hundred)ths?"
    return Patterns(
        before=regex.compile(
            rf"(?r)(?P<sign>{_MINUS}|\+|\b(?i:minus|negative) )?"
            rf"(?:(?P<currency>{currency})(?:{_SPACE}|(?:{_SPACE}|(?<=\p{{Sc}}))(?P<sign>{_MINUS}))?)?"
        ),
        after=regex.compile(
            rf"(?:[.,]{_MINUS}{{1,2}}(?![\w-]))?(?:(?:{_SPACE}|-)?(?P<scale>{scale}))?"
            rf"(?:{_SPACE}?(?:(?P<currency>{currency})(?!(?<=\s\S+)\d)|(?P<unit>\L<units>))(?!\p{{L}}))?",
            units=UNITS.split(),
        ),
        changes=regex.compile(
            rf"{_SPACE}?(?:(?P<word>(?i:\L<foreign>|{changing}|[千百割¢]|\p{{No}}|{scale})"
            rf"(?:(?<=[{_SCRIPTS}])|(?![\p{{L}}\p{{M}}]|[-.']\p{{L}})))|(?i:and an? (?:half|quarter|third)|point \w+)\b"
            rf"|(?<!{scale}{_SPACE}?)(?:{_MINUS}|to|and|or){_SPACE}?(?:{currency})?\d[\d.,]{{0,20}}{_SPACE}?{scale})",
            foreign=foreign,
        ),
    )
