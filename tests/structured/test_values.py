"""From a span to a number or a date. In each text, the span is between bars."""

import pytest

from lfm2_diffusion.tasks.extract.spans import Span
from lfm2_diffusion.tasks.extract.values import Converter


def converted(kind, marked):
    before, inside, after = marked.split("|")
    text = before + inside + after
    value = Converter(text).value(kind, Span(len(before), len(before + inside)))
    return value.value, text[slice(*value.span)], value.doubt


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
        ("number", "pages 10-|12|", 12, "12"),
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
        ("integer", "|two| and a half", "in words"),
        ("date", "|03/04/2024|", "2024-03-04 or 2024-04-03"),
        ("date", "|14 March|", "lacks a year"),
        ("date", "|14/03/24|", "century"),
        ("date", "|2023-02-29|", "not a day"),
        ("date", "|tomorrow|", "when the text was written"),
    ],
)
def test_what_has_no_sure_reading_stays_text_and_says_why(kind, marked, doubt):
    value, span, reason = converted(kind, marked)
    assert value == span == marked.split("|")[1] and doubt in reason
