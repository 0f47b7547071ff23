"""The formats of strings that are held. Any other only describes its string."""

import json
from functools import cache

from llguidance import LLMatcher, LLTokenizer

_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-]{_CLOCK})"
_UUID = "^H{8}-H{4}-%sH{3}-%sH{3}-H{12}$"

# The library's own dates and times take what few readers do: 29 February of any year, the year 0 and the second 60.
PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[tT]{_TIME}$",
    "uuid": (_UUID % ("H", "H")).replace("H", "[0-9a-fA-F]"),
    **{f"uuid{version}": (_UUID % (version, "[89abAB]")).replace("H", "[0-9a-fA-F]") for version in range(1, 9)},
}
BUILT_IN = ("duration", "email", "hostname", "ipv4", "ipv6", "uri")


def holding(name: str) -> dict[str, str]:
    """The keywords that keep a grammar to the format."""
    return {"pattern": PATTERNS[name]} if name in PATTERNS else {"format": name} if name in BUILT_IN else {}


def fits(name: str, text: str) -> bool:
    if not holding(name):
        return True
    matcher = _matcher(name).deep_copy()
    return matcher.consume_tokens(list(json.dumps(text).encode())) and matcher.is_accepting()


@cache
def _matcher(name: str) -> LLMatcher:
    source = LLMatcher.grammar_from_json_schema({"type": "string"} | holding(name))
    return LLMatcher(LLTokenizer("byte"), source, log_level=0)
