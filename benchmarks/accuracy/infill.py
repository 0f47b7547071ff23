"""Infill on a trained model: gaps in sentences, and `suffix` on lines cut from Python that people wrote."""

import ast
import random
import sysconfig
import textwrap
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.prompts import CASES, spread
from benchmarks.public_sets import PublicSets
from benchmarks.subject import Subject
from lfm2_diffusion.decoding.frame import Frame
from lfm2_diffusion.engine.timing import Figures
from lfm2_diffusion.request.prompt import Raw
from lfm2_diffusion.request.request import Request

LIBRARY_LINES, HUMAN_EVAL_LINES = 24, 40
NEWS_SENTENCES = 48
FUNCTION_LINES, FUNCTION_CHARACTERS = range(4, 15), 600
TEST_SECONDS = 3


class Cut(NamedTuple):
    prompt: str
    middle: str
    suffix: str

    @classmethod
    def of(cls, before: str, line: str, after: str, at_indent: bool) -> "Cut":
        """Editors ask with the cursor after an indent, or on an empty line. `line` has its line break."""
        start, stop = (len(line) - len(line.lstrip()), len(line) - 1) if at_indent else (0, len(line))
        return cls(before + line[:start], line[start:stop], line[stop:] + after)

    def answer(self, subject: Subject) -> Frame:
        *_, last = subject.engine.run(subject.engine.plan(Request(), Raw(self.prompt, suffix=self.suffix)))
        return last


NOISED_TEXTS, NOISE_SHARES = 40, (0.15, 0.7)


def measure_gaps(subject: Subject) -> Figures:
    """A sentence is right if each gap is one of its answers, but for case."""
    figures: Figures = {}
    for line in (CASES / "gaps.txt").read_text(encoding="utf-8").splitlines()[1:][: subject.prompts]:
        template, *answers = line.split(" | ")
        last = subject.engine.answer(Request(template=template))
        right = all(gap.lower() in some.lower().split("/") for gap, some in zip(last.gaps, answers, strict=True))
        kind = "Inside a word" if _is_in_a_word(template) else "One gap" if len(answers) == 1 else "Two gaps"
        figures.setdefault(kind, []).append(_marked(last, right))
    return figures


def measure_news(subject: Subject, sets: PublicSets) -> Figures:
    """Two words that are no neighbours are taken out of a sentence. Each is right if it comes back exactly."""
    rng, words_back = random.Random(0), []
    for sentence in spread(sets.news(), subject.prompts or NEWS_SENTENCES):
        words = sentence.split()
        plain = [place for place, word in enumerate(words) if word.isalpha()]
        taken = rng.choice([(one, other) for one in plain for other in plain if other > one + 1])
        template = " ".join("___" if place in taken else word for place, word in enumerate(words))
        last = subject.engine.answer(Request(template=template))
        words_back += [_marked(last, gap == words[place]) for gap, place in zip(last.gaps, taken, strict=True)]
    return {"Words of the news": words_back}


def measure_noise(subject: Subject, sets: PublicSets) -> Figures:
    """Three sentences of news are noised. Each masked token is right if it comes back exactly."""
    news, engine, figures = sets.news(), subject.engine, Figures()
    texts = spread([" ".join(news[at : at + 3]) for at in range(0, len(news), 3)], subject.prompts or NOISED_TEXTS)
    for share, (seed, text) in product(NOISE_SHARES, enumerate(texts)):
        first, *_, last = engine.generate(Request(canvas=[text], noise=share, seed=seed))
        slots = zip(first.ids, last.ids, engine.tokenize(text), strict=True)
        marks = [_marked(last, found == original) for given, found, original in slots if given is None]
        figures.setdefault(f"Tokens under {share:.0%} noise", []).extend(marks)
    return figures


def measure_library(subject: Subject) -> Figures:
    """A middle is right if it is the original, to the character."""
    answers = [(cut, cut.answer(subject)) for cut in islice(library_cuts(), subject.prompts or LIBRARY_LINES)]
    return {"Standard library": [cut._asdict() | _marked(last, last.text == cut.middle) for cut, last in answers]}


def measure_human_eval(subject: Subject) -> Figures:
    """A middle is right if the function then passes its tests (arXiv 2204.05999). This runs the model's code."""
    from human_eval.execution import check_correctness

    answers = []
    for problem, cut in islice(human_eval_cuts(), subject.prompts or HUMAN_EVAL_LINES):
        last = cut.answer(subject)
        passed = check_correctness(problem | {"prompt": cut.prompt}, last.text + cut.suffix, TEST_SECONDS)["passed"]
        answers.append(cut._asdict() | _marked(last, passed))
    return {"HumanEval": answers}


def table(figures: Figures) -> list[list[str]]:
    rows = [["", "Right", "Mean passes", "Most passes", "Mean seconds"]]
    for name, answers in figures.items():
        passes, seconds = [one["passes"] for one in answers], fmean(one["ms"] for one in answers) / 1000
        right = f"{sum(one['right'] for one in answers)} of {len(answers)}"
        rows.append([name, right, f"{fmean(passes):.1f}", str(max(passes)), f"{seconds:.2f}"])
    return rows


def human_eval_cuts(for_tuning: bool = False) -> Iterator[tuple[dict[str, str], Cut]]:
    """From each solution, a line of code that is not its last. The search was tuned on the other half of them."""
    from human_eval.data import read_problems

    problems = list(read_problems().values())
    random.Random(0).shuffle(problems)
    for number, problem in enumerate(problems[for_tuning::2]):
        lines = problem["canonical_solution"].splitlines(keepends=True)
        if places := [place for place, line in enumerate(lines) if line.strip()[:1] not in ("", "#")][:-1]:
            place = random.Random(problem["task_id"]).choice(places)
            before, after = problem["prompt"] + "".join(lines[:place]), "".join(lines[place + 1 :])
            yield problem, Cut.of(before, lines[place], after, at_indent=number % 2 == 0)


def library_cuts(for_tuning: bool = False) -> Iterator[Cut]:
    """From each module, a line of a short function, with the rest of that function alone. Likewise in two halves."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    random.Random(0).shuffle(modules)
    for number, path in enumerate(modules[for_tuning::2]):
        source = path.read_text(encoding="utf-8")
        lines = source.splitlines(keepends=True)
        found = [
            (function, statement.lineno - function.lineno)
            for function in ast.walk(ast.parse(source))
            if isinstance(function, ast.FunctionDef)
            and len(own := lines[function.lineno - 1 : function.end_lineno]) in FUNCTION_LINES
            and len("".join(own)) <= FUNCTION_CHARACTERS
            for statement in ast.walk(function)
            if _is_a_line(statement) and function.lineno < statement.lineno < function.end_lineno
        ]
        if found:
            function, place = random.Random(path.name).choice(found)
            own = textwrap.dedent("".join(lines[function.lineno - 1 : function.end_lineno])).splitlines(keepends=True)
            yield Cut.of("".join(own[:place]), own[place], "".join(own[place + 1 :]), at_indent=number % 2 == 0)


def _marked(last: Frame, right: bool) -> Figures:
    return {"text": last.text, "right": right, "passes": last.step, "ms": last.ms}


def _is_in_a_word(template: str) -> bool:
    before, _, after = template.partition("___")
    return before[-1:].isalpha() or after[:1].isalpha()


def _is_a_line(node: ast.AST) -> bool:
    """A statement of one line, or such a head of a branch or a loop. A docstring is none."""
    if isinstance(node, ast.If | ast.For | ast.While | ast.With):
        return node.body[0].lineno == node.lineno + 1
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return isinstance(node, ast.stmt) and node.lineno == node.end_lineno and not is_text
