"""From a span to a number or a date. In each text, the span is between bars."""

import random
from datetime import date, timedelta
from decimal import Decimal

import pytest
from babel import dates, numbers

from lfm2_diffusion.tasks.extract.spans import Span
from lfm2_diffusion.tasks.extract.values import Converter


def converted(kind, marked, locale=None):
    before, inside, after = marked.split("|")
    text, span = before + inside + after, Span(len(before), len(before + inside))
    converter = Converter(text, locale)
    value = converter.value(kind, span) if converter.can_be(kind, span) else None
    return value and (value.value, text[slice(*value.span)], value.doubt)


@pytest.mark.parametrize(
    ("kind", "marked", "value", "span"),
    [
        ("number", "Total |59,95 EUR|", 59.95, "59,95"),
        ("number", "It is |$1,299.50|.", 1299.5, "1,299.50"),
        ("number", "|1.299,50| €", 1299.5, "1.299,50"),
        ("number", "|1\u202f299,50| €", 1299.5, "1\u202f299,50"),
        ("number", "CHF |1'299.50|", 1299.5, "1'299.50"),
        ("number", "|$1,299| in all", 1299, "1,299"),
        ("number", "It was -|4.5| °C", -4.5, "-4.5"),
        ("number", "-kr |480|", -480, "-kr 480"),
        ("number", "Refund: -EUR |45.20|", -45.2, "-EUR 45.20"),
        ("number", "|-€ 45,20|", -45.2, "-€ 45,20"),
        ("number", "-US$|300|", -300, "-US$300"),
        ("number", "\u2013|$45.20|", -45.2, "\u2013$45.20"),
        ("number", "€ -|5|", -5, "€ -5"),
        ("number", "negative |five|", -5, "negative five"),
        ("number", "|$1.2| M", 1_200_000, "1.2 M"),
        ("number", "|$2.5MM|", 2_500_000, "2.5MM"),
        ("number", "|$1.5b|", 1_500_000_000, "1.5b"),
        ("number", "Rs |45| lakh", 4_500_000, "45 lakh"),
        ("number", "the rent is |€1,250| a month", 1250, "1,250"),
        ("number", "Miete |1.500| € und 59,95 € Strom", 1500, "1.500"),
        ("number", "Nur |45|,- €", 45, "45"),
        ("number", "a |$20| bill", 20, "20"),
        ("number", "|12.5kg| at $3/kg", 12.5, "12.5"),
        ("number", "up |15%|, to", 15, "15"),
        ("number", "価格は|1200|円です", 1200, "1200"),
        ("number", "Qty 2 |$19.99|", 19.99, "19.99"),
        ("integer", "Qty |2| $19.99", 2, "2"),
        ("integer", "Maria (|34|) is here", 34, "34"),
        ("integer", "a |12-year-old| boy", 12, "12"),
        ("integer", "- |12| eggs\n- 3 pears", 12, "12"),
        ("integer", "Order #|4512|.", 4512, "4512"),
        ("number", "|2.5| million people", 2_500_000, "2.5 million"),
        ("integer", "Invoice |004512|", 4512, "004512"),
        ("integer", "|1,299| visitors", 1299, "1,299"),
        ("integer", "for |twenty-three people|", 23, "twenty-three"),
        ("integer", "|٤٢|", 42, "٤٢"),
        ("string", "Invoice |004512|", "004512", "004512"),
        ("date", "Due |03/14/2024|.", "2024-03-14", "03/14/2024"),
        ("date", "Due |14.03|.2024", "2024-03-14", "14.03.2024"),
        ("date", "on |March 3rd|, 2024 at noon", "2024-03-03", "March 3rd, 2024"),
        ("date", "am |3. März 2024|", "2024-03-03", "3. März 2024"),
        ("date", "|2024-03-04|", "2024-03-04", "2024-03-04"),
        ("date", "|2024-03-04T09:30:00Z|", "2024-03-04", "2024-03-04"),
        ("date", "|03/14/25|", "2025-03-14", "03/14/25"),
        ("date", "born |14/03/85|", "1985-03-14", "14/03/85"),
        ("date", "From |03/04/2025| to 03/14/2025", "2025-03-04", "03/04/2025"),
        ("date", "|2026年4月9日|に", "2026-04-09", "2026年4月9日"),
        ("date", "|Friday, the 3rd of May 2024 at 9:30|", "2024-05-03", "3rd of May 2024"),
        ("date", "|14-Mar-2024|", "2024-03-14", "14-Mar-2024"),
        ("date", "Date: |Sept. 5, 2025| Total due: 40", "2025-09-05", "Sept. 5, 2025"),
        ("date", "the |March 5, 2025| meeting", "2025-03-05", "March 5, 2025"),
        ("date", "on |4 July 1776| in Philadelphia", "1776-07-04", "4 July 1776"),
        ("date", "el |1 de mayo de 2024|", "2024-05-01", "1 de mayo de 2024"),
    ],
)
def test_code_converts_what_has_one_reading(kind, marked, value, span):
    assert converted(kind, marked) == (value, span, "")


@pytest.mark.parametrize(
    ("kind", "marked", "doubt"),
    [
        ("number", "|1,299|", "1.299 or 1299"),
        ("number", "|3 or 4|", "more than one"),
        ("number", "|40k|", "may change"),
        ("number", "|1.2.3|", "not grouped"),
        ("integer", "|2.5|", "not a whole"),
        ("integer", "|12345678901234567890|", "more digits"),
        ("integer", "|two| and a half", "may change"),
        ("integer", "half a |million|", "may change"),
        ("integer", "|seven| thirty", "one number with"),
        ("integer", "Gallons |12.345|", "12.345 or 12345"),
        ("number", "pages 10-|12|", "before it"),
        ("number", "(|$3,200|)", "brackets"),
        ("integer", "$(|320|)", "brackets"),
        ("number", "|2.00|-", "“-” after"),
        ("number", "|45.00| CR", "“CR” after"),
        ("number", "- |$45.00|", "its sign"),
        ("number", "-Fr. |480|", "its sign"),
        ("number", "Total-----|15.50|", "before it"),
        ("number", "Total Amount:-|4500|", "before it"),
        ("integer", "Bill No:-|1042|", "before it"),
        ("number", "|2| Millionen Euro", "“Millionen” after"),
        ("number", "|12|万円", "“万” after"),
        ("number", "1万|2000|円", "one number with"),
        ("number", "|5|만", "“만” after"),
        ("number", "£2 or |30p|", "“p” after"),
        ("number", "between |$2| and $3 million", "may change"),
        ("number", "|5| ft 10", "one number with"),
        ("number", "|12| euros 50", "one number with"),
        ("number", "|1| 1/2 cups", "one number with"),
        ("number", "<|5| mg", "before it"),
        ("number", "|9:30|", "more than one"),
        ("number", "KWD |1,250| in the till", "1.25 or 1250"),
        ("integer", "Table 4 |200| g", "one number or two"),
        ("date", "|03/04/2024|", "2024-03-04 or 2024-04-03"),
        ("date", "|14-03-24|", "2014-03-24 or 2024-03-14"),
        ("date", "|14 March|", "lacks a year"),
        ("date", "on |12 May|, 1400 Main Street", "lacks a year"),
        ("date", "|Monday 14 April, 1400| hrs", "lacks a year"),
        ("date", "|March 5, 2100| Webster Street", "lacks a year"),
        ("date", "|March 5|, 2020 Webster Street", "lacks a year"),
        ("date", "|Saturday, June 2025|", "lacks a day"),
        ("date", "The sale runs |June 22|-26, 2026.", "range"),
        ("date", "14-|16 October 2026|", "range"),
        ("date", "|two days after 3 May 2025|", "number beside"),
        ("date", "Monday, |3 May 2024|", "is not a Monday"),
        ("date", "|14/03/60|", "century"),
        ("date", "version |1.2.20|.4", "joined"),
        ("date", "|2023-02-29|", "not a day"),
        ("date", "|tomorrow|", "when the text was written"),
    ],
)
def test_what_has_no_sure_reading_stays_text_and_says_why(kind, marked, doubt):
    value, span, reason = converted(kind, marked)
    assert value == span and doubt in reason
    assert marked.split("|")[1] in span or span in marked.split("|")[1]


@pytest.mark.parametrize("marked", ["a |tenth| of a mile", "wait a |second|", "|O'Brien|", "type |O| blood"])
def test_an_ordinal_or_a_letter_is_no_number(marked):
    assert converted("number", marked) is None


@pytest.mark.parametrize(
    ("kind", "text", "by_locale"),
    [
        ("date", "03/04/25", {"en_US": "2025-03-04", "en_GB": "2025-04-03", "ja": "2003-04-25"}),
        ("number", "1.500", {"en": 1.5, "de": 1500}),
        ("number", "1,500", {"en": 1500, "fr": 1.5}),
        ("integer", "zweihundert", {"de": 200}),
        ("date", "9 kwietnia 2026", {"pl": "2026-04-09"}),
    ],
)
def test_a_locale_settles_what_has_two_readings(kind, text, by_locale):
    assert {locale: converted(kind, f"|{text}|", locale)[0] for locale in by_locale} == by_locale


LOCALES = "en_US en_GB en_IN en_CA en_ZA de de_CH de_AT fr fr_CH es es_MX it nl pt pt_PT"
LOCALES += " sv da nb fi pl cs hu ro tr ru ja zh ko hi"
SETTINGS = ["{}", "Total: {}", "{}.", "Summe {}\nDanke", "x\t{}\ty", '"{}"', "[{}]", "Order 7, {}, ok"]


def outcomes(kind, write):
    """For values that Babel writes, with and without their locale named: whether each was converted."""
    rng, found = random.Random(0), {True: [], False: []}
    for _ in range(1500):
        locale = rng.choice(LOCALES.split())
        written, value = write(rng, locale)
        for is_named in found:
            marked = rng.choice(SETTINGS).format(f"|{written}|")
            result, _, doubt = converted(kind, marked, locale if is_named else None)
            assert doubt or result == value, (marked, locale, is_named)
            found[is_named].append(not doubt)
    return {is_named: sum(marks) / len(marks) for is_named, marks in found.items()}


def test_an_amount_of_any_locale_is_right_or_is_text():
    def write(rng, locale):
        number = Decimal(rng.randrange(1, 10 ** rng.randint(1, 9)) * rng.choice([1, 1, -1])).scaleb(-rng.choice([0, 2]))
        currency = rng.choice(["USD", "EUR", "GBP", "SEK", "CHF", "INR", "BRL", "PLN"])
        match rng.randrange(5):
            case 0:
                return numbers.format_decimal(number.scaleb(-1), locale=locale), float(number.scaleb(-1))
            case 1:
                number, form = rng.randint(11, 99) * 10 ** rng.randint(2, 8), rng.choice(["short", "long"])
                return numbers.format_compact_decimal(
                    number, format_type=form, locale=locale, fraction_digits=3
                ), number
            case 2:
                return numbers.format_currency(number, currency, locale=locale, format_type="accounting"), float(number)
        return numbers.format_currency(number, currency, locale=locale), float(number)

    shares = outcomes("number", write)
    assert shares[True] > 0.7 and shares[False] > 0.65


def test_a_date_of_any_locale_is_right_or_is_text():
    def write(rng, locale):
        day = date(1975, 1, 1) + timedelta(rng.randrange(55 * 365))
        return dates.format_date(day, rng.choice(["short", "medium", "long", "full"]), locale), day.isoformat()

    shares = outcomes("date", write)
    assert shares[True] > 0.85 and shares[False] > 0.55
