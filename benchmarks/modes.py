"""The decoding modes of a trained model, on short answers and on long ones."""

from benchmarks.subject import Subject
from lfm2_diffusion.engine.timing import Figures, time_answers

SHORT = (
    "What is the capital of Japan?",
    "Who wrote Pride and Prejudice?",
    "How many legs does a spider have?",
    "What is 12 times 12?",
    "Translate 'good morning' into French.",
    "Which planet is closest to the Sun?",
)
LONG = (
    "Explain how vaccines work.",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that checks whether a number is prime, and explain it.",
)
MAX_TOKENS = {"short": 32, "long": 128}


def measure(subject: Subject) -> Figures:
    """By length, the figures of each prompt."""
    return {
        length: [time_answers(subject.engine, prompt, MAX_TOKENS[length], subject.long_rounds) for prompt in prompts]
        for length, prompts in {"short": SHORT, "long": LONG}.items()
    }


def table(figures: Figures) -> list[list[str]]:
    rows = [["Answers", "Mode", "Tokens", "Passes", "Tokens a pass", "Tokens a second", "Against `ar`", "Worst prompt"]]
    for length, prompts in figures.items():
        by_mode = {answers[0]["mode"]: answers for answers in zip(*prompts, strict=True)}
        for mode, answers in by_mode.items():
            tokens, passes = (sum(answer[count] for answer in answers) for count in ("tokens", "passes"))
            row = [length, f"`{mode}`", str(tokens), str(passes), f"{tokens / passes:.2f}", f"{_rate(*answers):.1f}"]
            if plain := by_mode.get("ar"):
                worst = min(_rate(one) / _rate(other) for one, other in zip(answers, plain, strict=True))
                rows.append([*row, f"{_rate(*answers) / _rate(*plain):.2f}x", f"{worst:.2f}x"])
            else:
                rows.append([*row, "", ""])
    return rows


def _rate(*answers: Figures) -> float:
    return float(1000 * sum(answer["tokens"] for answer in answers) / sum(answer["ms"] for answer in answers))
