"""The regexes of a schema: as a grammar can follow them, which has no look-around, and as a whole text is checked."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import regex
from llguidance import regex_to_lark

MAX_SIZE = 100_000  # of all a request's patterns, in atoms: `regex` writes out the least count of each repetition
SET_CHARACTERS = 64  # of a set, that count as one more atom
MAX_AVOIDED = 32  # atoms in a row, each of which nests a group
ANY = r"[\s\S]"

_ESCAPE = r"\\(?:[pPxu]\{[\w =:^-]*\}|k<\w+>|[pP]\w|x\w\w|u\w{4}|[1-9]\d*|.)"
_TOKEN = regex.compile(
    rf"(?s)(?P<atom>{_ESCAPE}|\[\^\](?![^\[]*\])|(?P<set>\[\^?+\]?+(?:\\.|(?&set)|[^\[\]\\])*+\])|\(\?[imsU-]+\)|[^(|])"
    r"(?P<times>(?:[?*+]|\{(?:\d+,?\d*|,\d+)\})\??)?"
    r"|(?P<opening>\((?:\?(?:<?[=!]|P?<\w+>|[imsU-]*:))?(?![?*]))|(?P<bar>\|)"
)
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\Z", r"\z")


class Item(NamedTuple):
    text: str  # an atom, or what opens a group
    times: str = ""
    branches: "list[list[Item]] | None" = None


class Pattern:
    def __init__(self, source: str) -> None:
        self._source = source
        if source.startswith("(?x)"):
            source = regex.sub(r"(?s)(\\.)|\s|#[^\n]*", r"\1", source[4:])
        self._branches = _parsed(source)
        self._is_multiline = bool(regex.search(r"\(\?[isU]*m", source))
        self.size = _size(self._branches)

    @cached_property
    def loose(self) -> list[str]:
        """Regexes that a grammar can follow, all of which a text should match. The first is the main one."""
        [first, *others] = self._branches
        loose = [_loosened(self._branches)]
        for item in first[1:] if first and first[0].text in _STARTS and not others else ():
            if item.text not in _LOOKS or item.times or not item.branches:
                break
            if item.text == "(?=":
                loose.append(f"^(?:{_loosened(item.branches)})")
            elif item.text == "(?!":
                loose += filter(None, map(_avoiding, item.branches))
        return loose

    @cached_property
    def ways(self) -> int:
        """At most so many at once, in which a text may be matching the loose forms."""
        return math.prod(1 + _atoms(_parsed(one)) for one in self.loose)

    @property
    def is_held(self) -> bool:
        """Whether the loose form means the same."""
        return self.loose == [_spelt(self._branches)]

    @cached_property
    def exact(self) -> regex.Pattern[str]:
        """In JSON Schema, digits and word characters are ASCII, and `$` does not match before a last line break."""

        def for_checking(atom: str) -> str:
            if atom in _ENDS:
                return atom if atom == "$" and self._is_multiline else r"\Z"
            if atom.startswith("(?"):
                return atom.replace("U", "").replace("(?)", "")  # greed does not decide whether there is a match
            if atom.startswith("["):  # so that `regex` finds no group where `size` counted none
                atom = regex.sub(r"(?s)(\\.)|[()]", lambda found: found[1] or "\\" + found[0], atom)
            atom = regex.sub(r"(?s)\\[xu]\{(\w+)\}|\\.", _as_python_escape, atom).replace(r"\k<", r"\g<")
            return regex_to_lark(atom, "dw")

        return regex.compile(_spelt(self._branches, for_checking), regex.V1, cache_pattern=False)


class Patterns(dict[str, Pattern]):
    """Those of one request, by their source."""

    size = 0

    def add(self, source: str) -> None:
        """Raises `ValueError`."""
        if source in self:
            return
        try:
            pattern = self[source] = Pattern(source)
            self.size += pattern.size
            if self.size > MAX_SIZE:
                raise ValueError(f"the patterns repeat to more than the limit of {MAX_SIZE} characters")
            pattern.exact  # noqa: B018  # compiled here, and not on the model's thread
        except (ValueError, OverflowError, regex.error) as error:
            raise ValueError(f"In the pattern {source[:80]!r}: {getattr(error, 'msg', error)}.") from None


def _parsed(source: str) -> list[list[Item]]:
    groups: list[tuple[str, list[list[Item]]]] = [("", [[]])]
    at = 0
    while at < len(source):
        if not (token := _TOKEN.match(source, at)) or token["atom"] == "[":
            raise ValueError(f"{source[at : at + 4]!r} begins nothing that is known")
        at, atom, times = token.end(), token["atom"], (token["times"] or "").replace("{,", "{0,")
        if token["opening"]:
            groups.append((token["opening"], [[]]))
        elif token["bar"]:
            groups[-1][1].append([])
        elif atom == ")":
            if len(groups) == 1:
                raise ValueError("a group is closed that was not opened")
            opening, branches = groups.pop()
            groups[-1][1][-1].append(Item(opening, times, branches))
        elif atom in "?*+" or regex.match(r"\{\d+,?\d*\}", source, pos=token.start()):
            raise ValueError(f"{atom} has nothing to repeat")
        else:
            groups[-1][1][-1].append(Item(ANY if atom == "[^]" else "\\" + atom if atom in "{}]" else atom, times))
    if len(groups) > 1:
        raise ValueError("a group is not closed")
    return groups[0][1]


def _size(branches: list[list[Item]]) -> int:
    def sizes() -> Iterator[int]:
        for item in (item for branch in branches for item in branch):
            least = regex.match(r"\{(\d+)", item.times)
            copies = int(least[1]) + 1 if least else 2 if item.times.startswith("+") else 1
            yield copies * (1 + len(item.text) // SET_CHARACTERS + _size(item.branches or []))

    return sum(sizes())


def _atoms(branches: list[list[Item]]) -> int:
    items = (item for branch in branches for item in branch if item.text not in _STARTS + _ENDS)
    return sum(_atoms(item.branches) if item.branches else 1 for item in items)


def _spelt(branches: list[list[Item]], spell: Callable[[str], str] = str) -> str:
    def text_of(item: Item) -> str:
        return spell(item.text) + (f"{_spelt(item.branches, spell)})" if item.branches else "") + item.times

    return "|".join("".join(map(text_of, branch)) for branch in branches)


def _loosened(branches: list[list[Item]], at_start: bool = True, at_end: bool = True) -> str:
    """Takes every text that `branches` do. An anchor is held only at the pattern's edge."""

    def texts(branch: list[Item]) -> Iterator[str]:
        items = [item for item in branch if item.text not in (*_LOOKS, r"\b", r"\B")]
        wide = [place for place, item in enumerate(items) if not regex.fullmatch(r"\^|\$|\\[AZz]|\(\?.*\)", item.text)]
        first, last = (wide[0], wide[-1]) if wide else (len(items), -1)
        for place, item in enumerate(items):
            starts, ends = (
                (at_start and place <= first and not item.times),
                (at_end and place >= last and not item.times),
            )
            if item.branches:
                yield f"{item.text}{_loosened(item.branches, starts, ends)}){item.times}"
            elif item.text in _STARTS:
                yield item.text * starts
            elif item.text in _ENDS:
                yield item.text.replace("Z", "z") * ends
            else:
                yield f"{ANY}*" if regex.match(r"\\[1-9k]", item.text) else item.text + item.times

    return "|".join("".join(texts(branch)) for branch in branches)


def _avoiding(branch: list[Item]) -> str | None:
    """A regex for texts that do not begin with a match, if that is one of the usual things to rule out."""
    match [(item.text, item.times) for item in branch[bool(branch) and branch[0].text in _STARTS :]]:
        case [("$", "")]:
            return ANY
        case [(atom, "*"), ("$", "")] if other := _other_than(atom):
            return other
        case [(".", "*"), (atom, "")] if other := _other_than(atom):
            return f"^{other}*$"
        case [(".", "*"), (atom, ""), (again, "")] if atom == again and (other := _other_than(atom)):
            return f"^{atom}?(?:{other}{atom}?)*$"
        case atoms if 0 < len(atoms) <= MAX_AVOIDED and all(_other_than(atom) and not times for atom, times in atoms):
            rest = ""
            for atom, _ in reversed(atoms):
                rest = f"(?:$|{_other_than(atom)}{f'|{atom}{rest}' if rest else ''})"
            return f"^{rest}"
    return None


def _other_than(atom: str) -> str | None:
    """None unless the atom is one character of a set."""
    return None if regex.match(r"[.^$(]|\\[AZzbBk1-9]", atom) else f"[^{atom}]"


def _as_python_escape(escape: regex.Match[str]) -> str:
    return rf"\U{escape[1]:0>8}" if escape[1] else escape[0]
