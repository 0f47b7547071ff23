"""From a causal chat model to a folder that denoises: opens the base, trains, and measures the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lfm2_diffusion.backends.budget import release_memory
from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.loading import Loader
from lfm2_diffusion.engine.progress import Progress, Report
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models import drafts_file
from lfm2_diffusion.models.conversion import FORMAT, Conversion
from lfm2_diffusion.models.lora import Lora
from lfm2_diffusion.models.model import Checkpoint
from lfm2_diffusion.models.opening import open_model
from lfm2_diffusion.settings import Settings
from lfm2_diffusion.training.adapter import Adapter
from lfm2_diffusion.training.counting import Counter
from lfm2_diffusion.training.drafts import fit_drafts
from lfm2_diffusion.training.evaluate import Evaluation, evaluate
from lfm2_diffusion.training.folder import Folder, Record
from lfm2_diffusion.training.mask import find_mask
from lfm2_diffusion.training.model_card import model_card
from lfm2_diffusion.training.operations import FrozenNetwork, matrix_type
from lfm2_diffusion.training.prompts import GivenPrompts, OwnPrompts, Prompts
from lfm2_diffusion.training.resources import Resources
from lfm2_diffusion.training.schedule import DRAFTS_SHARE, Clock, Status, Training
from lfm2_diffusion.training.trainer import Trainer

TRAINED_STEPS = 5000  # so that a denoiser which is trained further gets a low rate


@dataclass(frozen=True)
class PromptFile:
    checksum: str
    encode: Callable[[Engine], Sequence[Sequence[int]]]


@dataclass(frozen=True, kw_only=True)
class Converter:
    """Its methods raise `LoadError`, `RequestError` for the user's prompts, and `OSError`."""

    settings: Settings  # its model is the base
    out: Path
    minutes: float  # in all, over every run
    system: str | None = None
    prompt_file: PromptFile | None = None
    report: Report = lambda _: None
    tell: Callable[[Status], None] = lambda _: None

    def convert(self) -> tuple[Record, Evaluation]:
        """The clock starts once the base has been fetched."""
        folder = Folder(self.out)
        folder.record()  # a folder that is not ours is refused before anything is fetched
        base = self._open_base()
        converted = self._conversion(base)
        with folder.locked():
            record = self._record(folder, converted)
            clock, counter = Clock(60 * self.minutes, record.seconds), self._counter(base)
            if not record.is_finished or self.minutes > record.minutes:
                record.is_finished, record.minutes = False, self.minutes
                self._train(base, converted, record, clock, counter)
                release_memory()
            if not record.slots:
                raise LoadError("The time ran out before the first step of training: raise --minutes.")
            if not record.is_finished:
                self._fit_drafts(counter, record, clock)
            engine = self._serve()
            held_out = [asked.ids for asked in self._prompts(engine).held_out]
            evaluation = evaluate(engine, held_out, clock.deadline)
            folder.save_card(model_card(record, evaluation))
        return record, evaluation

    @property
    def _resources(self) -> Resources:
        return Resources.of(self.settings.backend)

    def _loader(self, model: str | None) -> Loader:
        changes = {"model": model, "mode": None, "max_answers": self._resources.max_answers}
        return Loader(self.settings.model_copy(update=changes), self.report)

    def _open_base(self) -> Checkpoint:
        resources = self._resources
        assert self.settings.model
        base = open_model(
            self.settings.model, lambda share: self.report(Progress("downloading", share)), "convert", resources.check
        )
        assert isinstance(base, Checkpoint)
        if base.source.conversion and base.source.conversion.resolve() == self.out.resolve():
            raise LoadError("BASE and OUT are one folder: to go on, repeat the first command with more --minutes.")
        resources.check_network(base.config.name, base.network)
        return base

    def _conversion(self, base: Checkpoint) -> Conversion:
        """A base that denoises already keeps its ways."""
        source = base.source
        if source.conversion:
            converted = Conversion.of(source.conversion)
        else:
            converted = Conversion(format=FORMAT, base=source.origin, mask_id=find_mask(base))
        changes = {"base": source.origin, "revision": source.revision, "system": self.system or converted.system}
        return converted.model_copy(update=changes)

    def _record(self, folder: Folder, converted: Conversion) -> Record:
        prompts = self.prompt_file.checksum if self.prompt_file else None
        asked = Record(base=converted.base, revision=converted.revision, system=converted.system, prompts=prompts)
        if found := folder.record():
            found.check_same(asked, self.out)
        return found or asked

    def _prompts(self, engine: Engine) -> Prompts:
        return GivenPrompts(self.prompt_file.encode(engine)) if self.prompt_file else OwnPrompts(engine, self.system)

    def _counter(self, base: Checkpoint) -> Counter:
        """It goes on from the counts of an earlier run, or of a base that denoises already."""
        folders = filter(None, (self.out, base.source.conversion))
        earlier = next(filter(None, (drafts_file.read(folder, base.config.vocab_size) for folder in folders)), None)
        return Counter(earlier.evidence.counts if earlier else None)

    def _serve(self) -> Engine:
        loader = self._loader(str(self.out.absolute()))
        return loader.named_engine(loader.model())

    def _fit_drafts(self, counter: Counter, record: Record, clock: Clock) -> None:
        folder, engine = Folder(self.out), replace(self._serve(), pool_bytes=self._resources.kv_bytes)
        given, began = self._prompts(engine) if self.prompt_file else None, clock.spent

        def share_spent() -> float:
            self.tell(Status(spent := clock.spent, record.slots, stage="Fitting drafts"))
            return (spent - began) / (DRAFTS_SHARE * clock.allowed)

        if statistics := fit_drafts(engine, given, counter, record.chats, share_spent):
            folder.save_drafts(statistics)
        record.is_finished, record.seconds = True, clock.spent
        folder.save_record(record)

    def _train(self, base: Checkpoint, converted: Conversion, record: Record, clock: Clock, counter: Counter) -> None:
        folder, resources, device = Folder(self.out), self._resources, self._resources.device
        engine = replace(self._loader(self.settings.model).named_engine(base), pool_bytes=resources.kv_bytes)
        prompts = self._prompts(engine)
        start = Lora(self.out, base.network) if folder.has_adapter else base.weights.lora
        if not folder.has_adapter:
            record.steps = TRAINED_STEPS if start else 0
        trainer = Trainer(
            FrozenNetwork(base, matrix_type(device), device),
            Adapter(base.network, start, device),
            Denoiser(converted.mask_id, converted.logit_shift, use_lora=True),
            converted.block_size,
        )
        folder.save_record(record)
        folder.save_card(model_card(record, None))
        round_tokens = resources.round_tokens(base.network)
        count = (lambda _: None) if self.prompt_file else counter.add
        parts = (engine, prompts, trainer, converted, folder, record, resources, round_tokens, clock, self.tell, count)
        Training(*parts).run()
