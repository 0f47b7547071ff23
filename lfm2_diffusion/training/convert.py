"""From a causal chat model or an encoder to a folder that denoises: opens the base, trains, and measures the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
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
from lfm2_diffusion.models.modernbert import as_chat_model
from lfm2_diffusion.models.opening import open_model
from lfm2_diffusion.models.presets import FALLBACK
from lfm2_diffusion.settings import Settings
from lfm2_diffusion.text.chat import Message
from lfm2_diffusion.training.adapter import Adapter
from lfm2_diffusion.training.canvases import Canvases
from lfm2_diffusion.training.chats import Author, own_chats
from lfm2_diffusion.training.counting import Counter
from lfm2_diffusion.training.drafts import fit_drafts
from lfm2_diffusion.training.evaluate import Evaluation, evaluate
from lfm2_diffusion.training.folder import Folder, Record
from lfm2_diffusion.training.mask import find_mask
from lfm2_diffusion.training.model_card import model_card
from lfm2_diffusion.training.operations import FrozenNetwork, matrix_type
from lfm2_diffusion.training.prompts import Asked, GivenPrompts, OwnPrompts, Prompts
from lfm2_diffusion.training.resources import Resources
from lfm2_diffusion.training.schedule import Clock, Status, Training
from lfm2_diffusion.training.teacher import Teacher
from lfm2_diffusion.training.trainer import CausalTrainer, EncoderTrainer, Trainer

TRAINED_STEPS = 5000  # so that a denoiser which is trained further gets a low rate
DRAFTS_SHARE = 0.08  # of the time, for fitting a causal model's drafts
TAUGHT_HELD_OUT = 32  # an encoder's chats give few targets each
TAUGHT_ROUND_TOKENS = 12_000  # they have no cache, so many fit in a round


@dataclass(frozen=True)
class PromptFile:
    checksum: str
    encode: Callable[[Engine], Sequence[Sequence[int]]]  # for a causal model
    chats: Callable[[], Sequence[tuple[Message, ...]]]  # for an encoder; each may end with its answer
    has_answers: bool


@dataclass(frozen=True, kw_only=True)
class Converter:
    """Its methods raise `LoadError`, `RequestError` for the user's prompts, and `OSError`."""

    settings: Settings  # its model is the base
    out: Path
    minutes: float  # in all, over every run
    system: str | None = None
    prompt_file: PromptFile | None = None
    teacher: str | None = None
    report: Report = lambda _: None
    tell: Callable[[Status], None] = lambda _: None

    def convert(self) -> tuple[Record, Evaluation]:
        """The clock starts once the base has been fetched."""
        folder = Folder(self.out)
        folder.record()  # a folder that is not ours is refused before anything is fetched
        base = self._open_base()
        converted, is_causal = self._conversion(base), base.config.scheme.is_causal
        asked = self._record(converted, is_causal)
        with folder.locked():
            record = folder.record() or asked
            record.check_same(asked, self.out)
            clock, counter = Clock(60 * self.minutes, record.seconds), self._counter(base)
            if not record.is_finished or self.minutes > record.minutes:
                record.is_finished, record.minutes = False, self.minutes
                self._train(base, converted, record, clock, counter)
                release_memory()
            if not record.slots:
                raise LoadError("The time ran out before the first step of training: raise --minutes.")
            if not record.is_finished:
                if is_causal:
                    self._fit_drafts(counter, record, clock)
                record.is_finished, record.seconds = True, clock.spent
                folder.save_record(record)
            engine = self._engine(str(self.out.absolute()))
            evaluation = evaluate(engine, self._held_out(engine), clock.deadline)
            folder.save_card(model_card(record, evaluation, is_causal))
        return record, evaluation

    @cached_property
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
        elif base.config.scheme.is_causal:
            converted = Conversion(format=FORMAT, base=source.origin, mask_id=find_mask(base))
        else:
            config = base.config
            ways = {"logit_shift": 0, "block_size": config.block_size, "threshold": config.threshold, "tolerance": 0.0}
            converted = Conversion(format=FORMAT, base=source.origin, mask_id=config.blank_id).model_copy(update=ways)
        changes = {"base": source.origin, "revision": source.revision, "system": self.system or converted.system}
        return converted.model_copy(update=changes)

    def _record(self, converted: Conversion, is_causal: bool) -> Record:
        given = self.prompt_file
        if is_causal and (self.teacher or (given and given.has_answers)):
            raise LoadError("A causal model learns from its own answers: --teacher and --answers are for encoders.")
        needs_teacher = not (is_causal or (given and all(chat[-1].role == "assistant" for chat in given.chats())))
        return Record(
            base=converted.base,
            revision=converted.revision,
            system=converted.system,
            prompts=given.checksum if given else None,
            teacher=self.teacher or FALLBACK if needs_teacher else None,
        )

    def _prompts(self, engine: Engine) -> Prompts:
        if self.prompt_file:
            return GivenPrompts([Asked(tuple(ids)) for ids in self.prompt_file.encode(engine)])
        return OwnPrompts(engine, self.system)

    @cached_property
    def _teacher(self) -> Engine:
        return replace(self._engine(self.teacher or FALLBACK), pool_bytes=self._resources.kv_bytes)

    @cached_property
    def _taught_prompts(self) -> Prompts:
        if self.prompt_file:
            return GivenPrompts([Asked((), messages=chat) for chat in self.prompt_file.chats()], TAUGHT_HELD_OUT)
        if not self._teacher.config.scheme.is_causal:
            raise LoadError("Only a causal teacher writes prompts too: name another, or give --prompts.")
        return OwnPrompts(self._teacher, self.system, TAUGHT_HELD_OUT)

    def _held_out(self, engine: Engine) -> list[Sequence[int]]:
        if engine.config.scheme.is_causal:
            return [asked.ids for asked in self._prompts(engine).held_out]
        chats = (asked.messages[: -1 if asked.has_answer else None] for asked in self._taught_prompts.held_out)
        return [engine.planner.chat.encode([(turn.role, turn.content) for turn in chat], {}) for chat in chats]

    def _counter(self, base: Checkpoint) -> Counter:
        """It goes on from the counts of an earlier run, or of a base that denoises already."""
        folders = filter(None, (self.out, base.source.conversion))
        earlier = next(filter(None, (drafts_file.read(folder, base.config.vocab_size) for folder in folders)), None)
        return Counter(earlier.evidence.counts if earlier else None)

    def _engine(self, model: str) -> Engine:
        loader = self._loader(model)
        return loader.named_engine(loader.model())

    def _fit_drafts(self, counter: Counter, record: Record, clock: Clock) -> None:
        engine = replace(self._engine(str(self.out.absolute())), pool_bytes=self._resources.kv_bytes)
        given, began = self._prompts(engine) if self.prompt_file else None, clock.spent

        def share_spent() -> float:
            self.tell(Status(spent := clock.spent, record.slots, stage="Fitting drafts"))
            return (spent - began) / (DRAFTS_SHARE * clock.allowed)

        if statistics := fit_drafts(engine, given, counter, record.chats, share_spent):
            Folder(self.out).save_drafts(statistics)

    def _train(self, base: Checkpoint, converted: Conversion, record: Record, clock: Clock, counter: Counter) -> None:
        folder, resources, device = Folder(self.out), self._resources, self._resources.device
        is_causal = base.config.scheme.is_causal
        start = Lora(self.out, base.network) if folder.has_adapter else base.weights.lora
        if not folder.has_adapter:
            record.steps = TRAINED_STEPS if start else 0
        author, prompts = self._own_chats(base) if is_causal else self._taught_chats(base, converted)
        network, adapter = FrozenNetwork(base, matrix_type(device), device), Adapter(base.network, start, device)
        trainer: Trainer
        if isinstance(author, Teacher):
            trainer = EncoderTrainer(network, adapter, Canvases(author.student.config))
        else:
            denoiser = Denoiser(converted.mask_id, converted.logit_shift, use_lora=True)
            trainer = CausalTrainer(network, adapter, denoiser, converted.block_size)
        folder.save_record(record)
        folder.save_card(model_card(record, None, is_causal))
        round_tokens = resources.round_tokens(base.network) if is_causal else TAUGHT_ROUND_TOKENS
        count = counter.add if is_causal and not self.prompt_file else lambda _: None
        parts = (author, prompts, trainer, converted, folder, record, resources, round_tokens, clock, self.tell, count)
        Training(*parts, drafts_share=DRAFTS_SHARE * is_causal).run()

    def _own_chats(self, base: Checkpoint) -> tuple[Author, Prompts]:
        engine = replace(self._loader(self.settings.model).named_engine(base), pool_bytes=self._resources.kv_bytes)
        return partial(own_chats, engine), self._prompts(engine)

    def _taught_chats(self, base: Checkpoint, converted: Conversion) -> tuple[Author, Prompts]:
        chat, config = as_chat_model(base.source, base.tokenizer, converted.system)
        student = replace(base, chat=chat, config=converted.applied_to(config))
        return Teacher(student, lambda: self._teacher, self._taught_prompts), self._taught_prompts
