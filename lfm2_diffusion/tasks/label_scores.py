"""From the model's ranking of some labels to their logits. `choice`, `classify` and decisions share it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from lfm2_diffusion.decoding.ranking import Ids, Listed, Question, Ranking
from lfm2_diffusion.request.checks import cleaned
from lfm2_diffusion.tasks import wording
from lfm2_diffusion.tasks.calibration import Prior, against
from lfm2_diffusion.tasks.labels import DescribedLabel, LabelledText, plain
from lfm2_diffusion.tasks.layout import Planning
from lfm2_diffusion.tasks.overlap import WordOverlap
from lfm2_diffusion.tasks.wording import Quiz

TRUST = 0.75  # of a label's gain over its prior: taken whole, the gains make errors look sure


@dataclass(frozen=True)
class LabelScorer:
    """It depends on no text, so the texts of a request share one."""

    question: Question  # its answers are the labels, and then their descriptions
    paths: Sequence[Sequence[int]]  # by label, its answers
    overlap: WordOverlap | None = None
    catch_all: int | None = None  # the place of a label such as "other", unless examples show it

    @classmethod
    def of(
        cls,
        planning: Planning,
        field: str,
        quiz: Quiz,
        labels: Sequence[DescribedLabel],
        examples: Sequence[LabelledText] = (),
        lead: Ids = (),
    ) -> "LabelScorer":
        names, spellings, paths = [label.name for label in labels], [*quiz.spellings], list[list[int]]()
        for place, label in enumerate(labels):
            paths.append([place])
            if label.description and not quiz.has_answers:
                paths[-1].append(len(spellings))
                spellings.append(" " * spellings[place].startswith(" ") + plain(label.description))
        ended = wording.ended([cleaned(field, one) for one in spellings], quiz.closing)
        answers = tuple(tuple(ids) or planning.config.closing_ids[:1] for ids in planning.tokenizer.encode_each(ended))
        question = Question(Listed(answers), lead, tuple(planning.tokenizer.encode(quiz.closing)))
        if quiz.has_answers:
            return cls(question, paths)
        shown = defaultdict[str, list[str]](list)
        for example in examples:
            shown[example.label].append(example.text)
        documents = [
            " ".join([*(spellings[at] for at in own), *shown[name]]) for name, own in zip(names, paths, strict=True)
        ]
        catch_all = wording.catch_all(names)
        is_shown = catch_all is not None and bool(shown[names[catch_all]])
        return cls(question, paths, WordOverlap(documents), None if is_shown else catch_all)

    @property
    def lengths(self) -> list[int]:
        """Of the answers, in tokens."""
        return [self.question.answers.length(path) or 0 for own in self.paths for path in own]

    def against(self, priors: Sequence[Prior]) -> Question:
        """Pruning would leave a label with the score of a part, where that is compared with more than its rivals."""
        question = against(self.question, priors)
        is_plain = self.catch_all is None and all(len(own) == 1 for own in self.paths)
        return question if is_plain else question._replace(margin=math.inf)

    def logits(self, ranking: Ranking, text: str) -> list[float]:
        """A neutral text is itself an "other" one, so that label's prior would count against it.

        It scores as a label that no text changes, and that starts with the others' weight.
        """
        nodes = ranking.by_path()
        logits = [fmean(nodes[path].score for path in own) for own in self.paths]
        if self.catch_all is not None:
            logits[self.catch_all] = math.log(len(logits) - 1)
        if not self.overlap:
            return logits
        return [TRUST * logit + nats for logit, nats in zip(logits, self.overlap.nats(text), strict=True)]
