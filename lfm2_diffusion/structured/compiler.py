"""From a request's grammar specs to grammars over a model's tokens."""

import re
from collections.abc import Callable, Sequence

from llguidance import LLMatcher, LLParserLimits, grammar_from

from lfm2_diffusion.structured.grammar import NO_FORCING, Grammar, refusal
from lfm2_diffusion.structured.spec import MAX_INTERSECTION, GrammarSpec
from lfm2_diffusion.structured.vocabulary import Vocabulary

# Fuel is the library's measure of the time and memory that compiling takes. States are what following keeps.
MAX_FUEL, MAX_STATES = 1_000_000, 250_000
WHOLE_SHARES = 2  # of those limits and of forced text, for all the grammars of a request
MAX_TERMINALS = 512  # a chain of them compiles in time that grows with its square
TERMINAL = r"\b_*[A-Z][\w-]*"
COMMENT_OR_LITERAL = r'(?:#|//).*|"(?:\\.|[^"\\])*"?|/(?:\\.|[^/\\])*/?'

Compiled = dict[GrammarSpec, Grammar]


def compile_all(
    specs: Sequence[GrammarSpec], compiled: Compiled, vocabulary: Vocabulary, max_tokens: int
) -> list[Grammar]:
    """All of a plan's. `compiled` has those of the request's other plans, and gains these. Raises `RequestError`.

    Safe on any thread. Requests must not share a grammar: all the copies of a matcher count against one limit.
    """
    share = min(WHOLE_SHARES / len(set(specs)), 1)
    limits = LLParserLimits(
        initial_lexer_fuel=int(MAX_FUEL * share), max_lexer_states=int(MAX_STATES * share), verbose_errors=False
    )
    for spec in specs:
        if spec not in compiled:
            lark, check = _source(spec)
            matcher = LLMatcher(vocabulary.trie, f"{lark}\n{NO_FORCING}", log_level=0, limits=limits)
            compiled[spec] = Grammar(spec.field, matcher, vocabulary, int(max_tokens * share), check)
    return [compiled[spec] for spec in specs]


def _source(spec: GrammarSpec) -> tuple[str, Callable[[str], bool] | None]:
    """In Lark, and what judges a whole text."""
    try:
        if spec.syntax == "grammar":
            return _within_limits(grammar_from("grammar", spec.grammar)), None
        if not spec.forms:
            return spec.grammar, None
        from lfm2_diffusion.structured.forms import Forms  # its libraries would slow every start

        forms = Forms(spec.field, spec.forms)
        return forms.lark(), forms.is_valid
    except ValueError as error:
        raise refusal(spec.field, str(error)) from None
    except RecursionError:
        raise refusal(spec.field, "It is nested too deeply.") from None


def _within_limits(lark: str) -> str:
    """A caller's own grammar, checked for the work that the parser's limits miss."""
    marks = re.findall(f"{COMMENT_OR_LITERAL}|&|{TERMINAL}", lark)
    # An intersection's product is greatest if the operands share the whole text equally.
    operands = 1 + marks.count("&")
    if operands > 1 and len(lark) > (most := int(operands * MAX_INTERSECTION ** (1 / operands))):
        raise ValueError(f"With {operands - 1} of the operator &, the limit is {most} characters of grammar.")
    if (terminals := len({mark for mark in marks if re.fullmatch(TERMINAL, mark)})) > MAX_TERMINALS:
        raise ValueError(f"It has {terminals} named terminals; the limit is {MAX_TERMINALS}.")
    if "%json" in lark:
        from lfm2_diffusion.structured.forms import check_inline_schemas

        check_inline_schemas(lark)
    return lark
