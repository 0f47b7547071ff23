"""From settings to an engine that is ready: fetch, read, calibrate or map, warm up."""

import ctypes
import gc
import logging
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from lfm2_diffusion.backends import cuda
from lfm2_diffusion.backends.cpu_budget import cpu_budget, thread_count
from lfm2_diffusion.backends.int8.kernels import int8_backend, pick_kernel
from lfm2_diffusion.backends.int8.quantize import Int8Weights
from lfm2_diffusion.backends.operations import Backend
from lfm2_diffusion.backends.torch_backend import TorchBackend
from lfm2_diffusion.decoding.plan import Planner
from lfm2_diffusion.decoding.request import Extras, Request
from lfm2_diffusion.engine.calibration import calibrate, chats_for
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.fidelity import Fidelity
from lfm2_diffusion.engine.progress import Progress, Report, Stage
from lfm2_diffusion.engine.warm_cache import Stored, WarmCache, default_folder
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models import hub, presets
from lfm2_diffusion.models.blueprint import Blueprint, LibraryBlueprint
from lfm2_diffusion.models.model import Model
from lfm2_diffusion.settings import Settings

NO_INT8 = "This model has no int8 form: set LFM2_BACKEND to float or cuda."

logger = logging.getLogger(__name__)


def load_engine(settings: Settings, report: Report = lambda _: None) -> Engine:
    """Raises `LoadError`."""
    loader = Loader(settings, report)
    return loader.engine(loader.blueprint())


@dataclass
class Loader:
    settings: Settings
    report: Report
    notice: str | None = None

    def __post_init__(self) -> None:
        self.cpus: float = self.settings.threads or cpu_budget()
        self.threads = thread_count(self.cpus)
        torch.set_num_threads(self.threads)
        # What this machine cannot do is refused before anything is fetched.
        self.kernel = pick_kernel(self.settings.kernel)
        if self.settings.backend == "cuda":
            cuda.require_gpu()

    def own_blueprint(self, refusal: str) -> Blueprint:
        """For work on our own networks. Any other model gets `refusal`, before its weights are fetched."""
        blueprint = self.blueprint(refusal)
        assert isinstance(blueprint, Blueprint)
        return blueprint

    def blueprint(self, refusal: str | None = None) -> Blueprint | LibraryBlueprint:
        """Only a model that nobody named may give way to the fallback."""
        refusal = refusal or (NO_INT8 if self.settings.backend == "int8" else None)
        try:
            return self._open(self.settings.model or presets.DEFAULT, refusal)
        except hub.Unavailable as error:
            if self.settings.model:
                raise
            self.notice = (
                f"{error.cause}, so this is {presets.FALLBACK}: SmolLM2-360M-Instruct with our diffusion adapter."
            )
        logger.warning(self.notice)
        return self._open(presets.FALLBACK, refusal)

    def engine(self, blueprint: Blueprint | LibraryBlueprint) -> Engine:
        settings, card = self.settings, blueprint.card
        if settings.mode not in card.modes:
            raise LoadError(f"This model has no mode {settings.mode}: set LFM2_MODE to {' or '.join(card.modes)}.")
        backend, fidelity = self._backend(blueprint)
        engine = Engine(
            model=Model(card, blueprint.tokenizer, backend),
            planner=Planner(card, blueprint.tokenizer, blueprint.chat, settings.mode, settings.max_prompt_tokens),
            backend=settings.backend,
            kernel=backend.kernel,
            threads=self.threads,
            fidelity=fidelity,
            notice=self.notice,
        )
        self._tell("warming")
        _warm_up(engine)
        _release_memory()
        return engine

    def prepare(self, blueprint: Blueprint) -> Path:
        """Fills the warm cache, and returns its file."""
        cache, chats = self._warm_cache(blueprint), chats_for(self.cpus)
        if not cache.load(chats):
            try:
                cache.save(self._quantize(blueprint, chats), chats)
            except OSError as error:
                raise LoadError(
                    f"{cache.path} cannot be written ({error.strerror}): set LFM2_CACHE_DIR to a writable folder."
                ) from error
        return cache.path

    def _warm_cache(self, blueprint: Blueprint) -> WarmCache:
        return WarmCache(self.settings.cache_dir or default_folder(), blueprint)

    def _open(self, model: str, refusal: str | None) -> Blueprint | LibraryBlueprint:
        return presets.open_model(model, lambda fraction: self._tell("downloading", fraction), refusal)

    def _backend(self, blueprint: Blueprint | LibraryBlueprint) -> tuple[Backend, Fidelity | None]:
        if isinstance(blueprint, LibraryBlueprint):
            place = (torch.bfloat16, "cuda") if self.settings.backend == "cuda" else (torch.float32, "cpu")
            return blueprint.backend(*place), None
        if self.settings.backend != "int8":
            kind = cuda.CudaBackend if self.settings.backend == "cuda" else TorchBackend
            return kind(blueprint.network, blueprint.weights, blueprint.card.banned_ids), None
        if self.kernel == "torch" and self.settings.kernel == "auto":
            logger.warning(
                "The native kernels are not built or need AVX2, so int8 runs on torch, which is much slower."
            )
        stored = self._stored(blueprint)
        if stored.fidelity.warning:
            logger.warning(stored.fidelity.warning)
        return self._int8(blueprint, stored.weights), stored.fidelity

    def _stored(self, blueprint: Blueprint) -> Stored:
        cache, chats = self._warm_cache(blueprint), chats_for(self.cpus)
        if stored := cache.load(chats):
            return stored
        stored = self._quantize(blueprint, chats)
        try:
            cache.save(stored, chats)
        except OSError as error:
            logger.warning("The int8 weights cannot be kept (%s): the next start will calibrate again.", error)
        return cache.load(chats) or stored  # mapped, they are shared between processes

    def _quantize(self, blueprint: Blueprint, chats: int) -> Stored:
        self._tell("calibrating", 0.0)
        calibration = calibrate(blueprint, chats, lambda fraction: self._tell("calibrating", fraction))
        self._tell("checking")
        stored = Stored(calibration.weights, calibration.check(self._int8(blueprint, calibration.weights)))
        del calibration
        _release_memory()
        return stored

    def _int8(self, blueprint: Blueprint, weights: Int8Weights) -> Backend:
        banned_ids = blueprint.card.banned_ids
        return int8_backend(blueprint.network, blueprint.weights, banned_ids, weights, self.kernel, self.threads)

    def _tell(self, stage: Stage, fraction: float | None = None) -> None:
        self.report(Progress(stage, fraction, self.notice))


def _warm_up(engine: Engine) -> None:
    """One short answer, so that the first visitor finds buffers and threads ready."""
    card = engine.model.card
    planner = Planner(card, engine.model.tokenizer, engine.planner.chat, "diffusion", card.context)
    request = Request(prompt=card.examples[0], max_tokens=card.block_size, steps=2)
    deque(engine.run(planner.plan(request, Extras())), maxlen=0)


def _release_memory() -> None:
    """glibc keeps freed memory for reuse unless asked, and calibration frees far more than serving will need."""
    gc.collect()
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
