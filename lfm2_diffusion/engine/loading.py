"""From settings to an engine that is ready: fetch, read, calibrate and measure or map, warm up.

With a warm cache and a native kernel, nothing here imports torch: that would take most of the time, and 0.2 GB.
"""

import logging
import math
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.backends.budget import cpu_budget, memory_budget, release_memory, thread_count
from lfm2_diffusion.backends.int8.kernels import int8_backend, pick_kernel
from lfm2_diffusion.backends.int8.layout import Int8Weights
from lfm2_diffusion.backends.passes import Traits
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.progress import Progress, Report, Stage
from lfm2_diffusion.engine.proof import own_answer, trials
from lfm2_diffusion.engine.timing import ridge_rows
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.models import hub, presets
from lfm2_diffusion.models.config import ModelConfig
from lfm2_diffusion.models.conversion import NO_DENOISER
from lfm2_diffusion.models.model import Checkpoint, Model, Use
from lfm2_diffusion.models.opening import open_model
from lfm2_diffusion.quantization.fidelity import CACHE_LEEWAY, Agreement, Fidelity
from lfm2_diffusion.quantization.samples import chats_for
from lfm2_diffusion.quantization.warm_cache import Figure, Stored, WarmCache, default_folder
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.settings import Settings
from lfm2_diffusion.tasks.planner import Planner

MEGABYTE = 1 << 20
POOL_SHARE, MOST_POOL_BYTES = 0.25, 2048 * MEGABYTE  # by default
SHORT_PROMPT_TOKENS = 128
CPU_CACHE_BYTES = 64 * MEGABYTE  # smaller weights may never be read from memory
WEIGHT_BYTES, OTHER_BYTES = {"int8": 1, "float": 4, "cuda": 2}, 500 * MEGABYTE  # the least that a model takes

logger = logging.getLogger(__name__)


def load_engine(settings: Settings, report: Report = lambda _: None) -> Engine:
    """Raises `LoadError`."""
    loader = Loader(settings, report)
    return loader.named_engine(loader.model()) if settings.model else loader.default_engine()


def _warn_unwritable(folder: Path, error: OSError) -> None:
    logger.warning("The warm cache cannot be kept in %s (%s): the next start will make it again.", folder, error)


@dataclass
class Loader:
    settings: Settings
    report: Report
    on_unwritable: Callable[[Path, OSError], None] = _warn_unwritable
    notice: str | None = None

    def __post_init__(self) -> None:
        self.cpus: float = self.settings.threads or cpu_budget()
        self.threads = thread_count(self.cpus)
        self.cache_dir = self.settings.cache_dir or default_folder()
        # What this machine cannot do is refused before anything is fetched.
        self.kernel = pick_kernel(self.settings.kernel)
        if self.settings.backend != "int8" or self.kernel == "torch" or sys.modules.get("torch"):
            self.start_torch()
        if self.settings.backend == "cuda":
            _gpu_memory()

    def start_torch(self) -> None:
        """Call it before torch is imported, as its OpenMP reads the environment only then."""
        # By default a waiting thread spins for milliseconds, on a core that the thread it waits for may need.
        if "OMP_WAIT_POLICY" not in os.environ:
            os.environ.setdefault("GOMP_SPINCOUNT", "5000")
        import torch

        torch.set_num_threads(self.threads)

    def checkpoint(self, use: Use) -> Checkpoint:
        """A family whose network is not ours refuses these uses."""
        model = self.model(use)
        assert isinstance(model, Checkpoint)
        return model

    def model(self, use: Use | None = None) -> Model:
        """Only a model that nobody named may give way to the fallback."""
        try:
            return self._open(self.settings.model or presets.DEFAULT, use)
        except hub.Unavailable as error:
            if self.settings.model:
                raise
            return self._fallback(error.cause, use)

    def named_engine(self, model: Model) -> Engine:
        """Unless a backend was named too, float32 takes over from an int8 that hurts, if it fits."""
        engine = self.engine(model)
        if _is_hurt(engine) and "backend" not in self.settings.model_fields_set:
            try:
                plain = self._in_float(model, "This model runs in float32, which is slower, as int8 hurts it.")
            except LoadError as error:
                logger.warning("%s", error)
            else:
                del engine
                engine = plain.engine(model)
                logger.warning(plain.notice)
        if engine.fidelity and engine.fidelity.warning:
            logger.warning(engine.fidelity.warning)
        return engine

    def default_engine(self) -> Engine:
        """Nobody has asked for the default model, so whatever keeps it from answering gives way to the fallback."""
        try:
            return self._proven(self._open(presets.DEFAULT))
        except hub.Unavailable as error:
            cause = error.cause
        except LoadError as error:
            cause = f"The default model did not start ({str(error).removesuffix('.')})"
        except Exception as error:
            logger.exception("The default model failed")
            cause = f"The default model failed with {type(error).__name__}, of which the log has more"
        release_memory()
        return self.named_engine(self._fallback(cause))

    def _proven(self, model: Model) -> Engine:
        engine = self.engine(model)
        if not _is_hurt(engine) and any(trial.right for trial in trials(engine)):
            return engine
        fault = "int8 hurts it" if _is_hurt(engine) else f"in {engine.backend_name} it got no simple question right"
        if engine.backend_name != "int8":
            raise LoadError(f"{fault}; `lfm2-diffusion check` shows how.")
        del engine
        plain = self._in_float(model, f"The default model runs in float32, which is slower, as {fault}.")
        engine = plain._proven(model)
        logger.warning(plain.notice)
        return engine

    def _in_float(self, model: Model, notice: str) -> "Loader":
        """In place of int8. Raises `LoadError` if the model would not fit."""
        assert isinstance(model, Checkpoint)
        settings = self.settings.model_copy(update={"backend": "float"})
        plain = replace(self, settings=settings, notice=" ".join(filter(None, (self.notice, notice))))
        plain._weigh("In float32 it", _parameters(model))
        return plain

    def _fallback(self, cause: str, use: Use | None = None) -> Model:
        self.notice = f"{cause}, so this is {presets.FALLBACK}: SmolLM2-360M-Instruct with our diffusion adapter."
        logger.warning(self.notice)
        return self._open(presets.FALLBACK, use)

    def engine(self, model: Model) -> Engine:
        settings, config, modes = self.settings, model.config, model.config.scheme.modes
        if settings.mode and settings.mode not in modes:
            cause = NO_DENOISER if settings.mode == "diffusion" else f"This model has no mode {settings.mode}"
            raise LoadError(f"{cause}: set LFM2_MODE to {' or '.join(modes)}.")
        backend, fidelity = self._backend(model)
        pool_bytes, max_model_len = self._pool(config, backend.traits)
        planner = Planner(config, model.tokenizer, model.chat, settings.mode, settings.max_prompt_tokens, max_model_len)
        if config.scheme.approximate_cache and (cache := self._cache_agreement(model, planner, backend)):
            fidelity = (fidelity or Fidelity()).model_copy(update={"cache": cache})
            if cache.is_harmed(CACHE_LEEWAY):
                logger.info("The approximate cache hurts this model, so passes are exact by default, and slower.")
                planner = replace(planner, config=replace(config, cache="none"))
        engine = Engine(
            planner=planner,
            backend=backend,
            backend_name=settings.backend,
            threads=self.threads,
            max_answers=settings.max_answers,
            pool_bytes=pool_bytes,
            fidelity=fidelity,
            notice=self.notice,
        )
        self._tell("warming")
        _warm_up(engine)
        release_memory()
        return engine

    def _open(self, model: str, use: Use | None = None) -> Model:
        use = use or ("int8" if self.settings.backend == "int8" else "answers")
        return open_model(model, lambda fraction: self._tell("downloading", fraction), use, self._weigh)

    def _weigh(self, name: str, parameters: float) -> None:
        backend = self.settings.backend
        needed = parameters * WEIGHT_BYTES[backend] + OTHER_BYTES
        memory = _gpu_memory()[1] if backend == "cuda" else memory_budget()
        if needed > memory:
            raise LoadError(
                f"{name} needs at least {needed / 1e9:.1f} GB of memory on the backend {backend}, and there are "
                f"{memory / 1e9:.1f} GB: choose a smaller model from `lfm2-diffusion models`."
            )

    def _pool(self, config: ModelConfig, traits: Traits) -> tuple[int, int]:
        """Its bytes, and the positions that one answer may have. Only a limit that was set refuses any."""
        if not (megabytes := self.settings.pool_megabytes):
            memory = _gpu_memory()[0] if self.settings.backend == "cuda" else memory_budget()
            return min(int(memory * POOL_SHARE), MOST_POOL_BYTES), config.max_model_len
        step = traits.cache_step
        positions = megabytes * MEGABYTE // traits.bytes_per_position // step * step - len(config.closing_ids)
        if positions < (least := min(config.max_tokens + SHORT_PROMPT_TOKENS, config.max_model_len)):
            needed = math.ceil((least + len(config.closing_ids) + step) * traits.bytes_per_position / MEGABYTE)
            raise LoadError(
                f"{megabytes} MB hold no answer of this model: set LFM2_POOL_MEGABYTES to {needed} or more."
            )
        return megabytes * MEGABYTE, min(positions, config.max_model_len)

    def _backend(self, checkpoint: Model) -> tuple[Backend, Fidelity | None]:
        if self.settings.backend != "int8":
            return checkpoint.unquantized(gpu=self.settings.backend == "cuda"), None
        assert isinstance(checkpoint, Checkpoint)
        if self.kernel == "torch" and self.settings.kernel == "auto":
            logger.warning(
                "The native kernels are not built, or this CPU has none, so int8 runs on torch, which is much slower."
            )
        stored = self._stored(checkpoint)
        self._fit_ridge(checkpoint, backend := self._int8(checkpoint, stored.weights))
        return backend, stored.fidelity

    def _stored(self, checkpoint: Checkpoint) -> Stored:
        base = self._stored(checkpoint.base).weights if checkpoint.base else None
        cache, chats = WarmCache(self.cache_dir, checkpoint, base), chats_for(self.cpus)
        if not (stored := cache.load(chats)):
            stored = self._quantize(checkpoint, chats, base)
            try:
                cache.save(replace(stored, weights=stored.weights._replace(matrices={})) if base else stored, chats)
            except OSError as error:
                self.on_unwritable(self.cache_dir, error)
            stored = cache.load(chats) or stored  # mapped, they are shared between processes
        return replace(stored, weights=stored.weights._replace(matrices=base.matrices)) if base else stored

    def _figure(self, model: Model, name: str, measure: Callable[[], Figure], conditions: str = "") -> Figure:
        """Measured once, and kept with the warm cache."""
        warm_cache = WarmCache(self.cache_dir, model)
        if not (figure := warm_cache.load_figure(name, conditions)):
            figure = measure()
            try:
                warm_cache.save_figure(name, conditions, figure)
            except OSError as error:
                self.on_unwritable(self.cache_dir, error)
        return figure

    def _cache_agreement(self, model: Model, planner: Planner, backend: Backend) -> Agreement | None:
        """On each backend, as the model writes on it."""

        def measure() -> Figure:
            self._tell("checking")
            self.start_torch()
            from lfm2_diffusion.engine.cache_check import check_cache

            return Figure(agreement=check_cache(planner, backend))

        return self._figure(model, self.settings.backend, measure).agreement

    def _fit_ridge(self, checkpoint: Checkpoint, backend: Backend) -> None:
        """Narrows the kernel's usual drafts on a slow CPU. Only where rows are exact, so a clock changes no text."""
        drafts = "speculative" in checkpoint.config.scheme.modes
        if drafts and backend.traits.exact_rows and _parameters(checkpoint) > CPU_CACHE_BYTES:
            machine = f"{platform.node()} {self.kernel} {self.threads}"
            figure = self._figure(checkpoint, "ridge", lambda: Figure(ridge_rows=ridge_rows(backend)), machine)
            backend.traits = replace(backend.traits, ridge_rows=min(figure.ridge_rows, backend.traits.ridge_rows))

    def _quantize(self, checkpoint: Checkpoint, chats: int, base: Int8Weights | None) -> Stored:
        if not base:
            self._tell("calibrating", 0.0)
        self.start_torch()
        from lfm2_diffusion.quantization.calibration import calibrate

        calibration = calibrate(checkpoint, chats, lambda fraction: self._tell("calibrating", fraction), base)
        self._tell("checking")
        stored = Stored(calibration.weights, calibration.check(self._int8(checkpoint, calibration.weights)))
        del calibration
        release_memory()
        return stored

    def _int8(self, checkpoint: Checkpoint, weights: Int8Weights) -> Backend:
        suppress_tokens = checkpoint.config.suppress_tokens
        return int8_backend(checkpoint.network, checkpoint.weights, suppress_tokens, weights, self.kernel, self.threads)

    def _tell(self, stage: Stage, fraction: float | None = None) -> None:
        self.report(Progress(stage, fraction, self.notice))


def _parameters(checkpoint: Checkpoint) -> int:
    return sum(linear.inputs * linear.outputs for linear in checkpoint.network.linears)


def _is_hurt(engine: Engine) -> bool:
    return bool(engine.fidelity and engine.fidelity.warning)


def _gpu_memory() -> tuple[int, int]:
    """Free, and in all. Raises `LoadError` if there is no GPU."""
    import torch

    from lfm2_diffusion.backends import cuda

    cuda.require_gpu()
    return torch.cuda.mem_get_info()


def _warm_up(engine: Engine) -> None:
    """One short answer, so that the first visitor finds buffers and threads ready."""
    config = engine.config
    slots = max(config.block_size, 2)
    own_answer(engine, Request(prompt=config.examples[0], max_tokens=slots, steps=2, closed=not config.chats))
