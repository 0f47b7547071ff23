"""Whether a text is valid by a normalised schema, by `jsonschema`. The model waits meanwhile, so time is limited."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators  # type: ignore[import-untyped]
from referencing import Registry

from lfm2_diffusion.structured import formats
from lfm2_diffusion.structured.patterns import Patterns
from lfm2_diffusion.structured.schema import MAX_DEPTH, Node

MAX_SECONDS = 0.5  # of the thread's own processor time, so a busy machine changes nothing

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Node], Errors]


def is_valid(readings: Sequence[tuple[str, Node]], patterns: Patterns) -> bool:
    """Whether one of the texts is JSON of its schema. Raises `TimeoutError` and `RecursionError`."""
    validator = _Keywords(patterns).validator()
    for text, schema in readings:
        try:
            value = json.loads(text)
        except ValueError:  # an integer of more digits than Python reads
            continue
        if validator(schema, registry=Registry()).is_valid(value):
            return True
    return False


class _Keywords:
    """In place of those of the library that use `re`, which cannot be stopped, or that round."""

    def __init__(self, patterns: Patterns) -> None:
        self._patterns, self._deadline = patterns, time.thread_time() + MAX_SECONDS
        self._depth = 0

    def validator(self) -> Any:
        keywords = Draft202012Validator.VALIDATORS | {
            "pattern": _unless(str, self._matches),
            "format": _unless(str, formats.fits),
            "multipleOf": _unless(int | float, _divides),
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
        }
        return validators.extend(Draft202012Validator, {name: self._limited(one) for name, one in keywords.items()})

    def _limited(self, keyword: Keyword) -> Keyword:
        def limited(validator: Any, value: Any, instance: Any, schema: Node) -> Errors:
            self._seconds_left()
            if self._depth >= MAX_DEPTH:
                raise RecursionError
            self._depth += 1
            try:
                yield from keyword(validator, value, instance, schema) or ()
            finally:
                self._depth -= 1

        return limited

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return left

    def _matches(self, pattern: str, text: str) -> bool:
        return bool(self._patterns[pattern].exact.search(text, timeout=self._seconds_left()))

    def _pattern_properties(self, validator: Any, by_pattern: Node, instance: Any, schema: Node) -> Errors:
        for key, value in instance.items() if isinstance(instance, dict) else ():
            for pattern, subschema in by_pattern.items():
                if self._matches(pattern, key):
                    yield from validator.descend(value, subschema)

    def _additional_properties(self, validator: Any, subschema: Node | bool, instance: Any, schema: Node) -> Errors:
        for key, value in instance.items() if isinstance(instance, dict) else ():
            is_named = key in schema.get("properties", ())
            if not is_named and not any(self._matches(one, key) for one in schema.get("patternProperties", ())):
                yield from validator.descend(value, subschema)


def _unless(kind: Any, holds: Callable[[Any, Any], bool]) -> Keyword:
    """A keyword that fails on an instance of its kind unless `holds`."""

    def keyword(validator: Any, value: Any, instance: Any, schema: Node) -> Errors:
        if isinstance(instance, kind) and not isinstance(instance, bool) and not holds(value, instance):
            yield ValidationError("")

    return keyword


def _divides(step: float, number: float) -> bool:
    """In decimals, as they were written: 19.99 is a multiple of 0.01."""
    return abs(number) != math.inf and Fraction(str(number)) % Fraction(str(step)) == 0
