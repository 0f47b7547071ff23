"""Whether a request that sets nothing gets a whole answer with no loop, and what the loop guard does to other text."""

import re
from collections import Counter
from collections.abc import Sequence

from benchmarks import prompts
from benchmarks.speed.modes import total
from benchmarks.subject import Subject
from lfm2_diffusion.engine.timing import Figures
from lfm2_diffusion.request.request import Request

SENTENCE_WORDS, TIMES = 5, 3


def loops(text: str) -> bool:
    """A sentence or a line of some length comes three times, whatever its numbers. Indented code may."""
    prose = re.sub(r"(?m)^\s{2,}\S.*", "", text.lower())
    sentences = (tuple(re.findall(r"[^\W\d]+", sentence)) for sentence in re.split(r"[.!?\n]", prose))
    return any(len(words) >= SENTENCE_WORDS and count >= TIMES for words, count in Counter(sentences).items())


def measure(subject: Subject) -> Figures:
    def answers(asked: Sequence[str], **fields: object) -> list[Figures]:
        requests = [Request.model_validate({"prompt": prompt} | fields) for prompt in asked]
        return [
            {"prompt": prompt, "text": last.text, "tokens": last.completion_tokens}
            | {"whole": last.finish_reason == "stop", "loops": loops(last.text)}
            for prompt, last in zip(asked, subject.engine.answer_all(requests), strict=True)
        ]

    kinds = {"Everyday requests": prompts.own("requests"), "Tables, code and refrains": prompts.own("repeats")}
    kinds |= {"Edits": prompts.edits()} | ({"MT-Bench": prompts.chats(subject.data)} if subject.data else {})
    return {
        f"{kind}, `{mode}`": [
            answers(prompts.spread(asked, subject.prompts), mode=mode, loop_penalty=penalty) for penalty in (0, None)
        ]
        for kind, asked in kinds.items()
        for mode in subject.engine.config.scheme.modes
        if mode != "ar"  # `speculative` writes its text
    }


def table(figures: Figures) -> list[list[str]]:
    rows = [["", "Answers", "Whole", "Loop", "Whole, unguarded", "Loop, unguarded", "Sound answers that it changes"]]
    for name, (plain, guarded) in figures.items():
        counts = [total(answers, mark) for answers in (guarded, plain) for mark in ("whole", "loops")]
        sound = [
            old["text"] != new["text"] for old, new in zip(plain, guarded, strict=True) if old["whole"] > old["loops"]
        ]
        rows.append([name, str(len(plain)), *map(str, counts), f"{sum(sound)} of {len(sound)}"])
    return rows
