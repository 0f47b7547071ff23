"""A model's life in a server: loaded in the background, then served, on one thread."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from lfm2_diffusion.engine.batcher import Batcher
from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.job import ServiceError
from lfm2_diffusion.engine.progress import Progress, Report
from lfm2_diffusion.engine.scheduler import Scheduler
from lfm2_diffusion.errors import LoadError
from lfm2_diffusion.settings import Settings

Load = Callable[[Settings, Report], Engine]

LOADING_RETRY_SECONDS = 5

log = logging.getLogger(__name__)


def load_engine(settings: Settings, report: Report) -> Engine:
    """Imports the backends only now: on the model's thread, after any fork, while the page is already served."""
    from lfm2_diffusion.engine import loading

    return loading.load_engine(settings, report)


class Service:
    def __init__(self, settings: Settings, load: Load = load_engine) -> None:
        self.scheduler = Scheduler(settings)
        self._progress = Progress("starting", None, None)
        self._engine: Engine | None = None
        self._description: dict[str, Any] = {}
        self._failure: str | None = None
        self._settled = threading.Event()
        self._thread = threading.Thread(target=self._live, args=(settings, load), name="model", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wait(self) -> None:
        """Returns once the model is ready. Raises `LoadError`."""
        self._settled.wait()
        if self._failure:
            raise LoadError(self._failure)

    def engine(self) -> Engine:
        """Raises `ServiceError` unless the model takes work."""
        if self._failure:
            raise ServiceError("unavailable", self._failure)
        self.scheduler.check()
        if not self._thread.is_alive():  # as in a worker that was forked after `start`
            raise ServiceError("unavailable", "The model has stopped.")
        if self._engine is None:
            raise ServiceError("loading", "The model is still loading.", LOADING_RETRY_SECONDS)
        return self._engine

    @property
    def batcher(self) -> Batcher | None:
        return self._engine.batcher if self._engine else None

    def readiness(self) -> dict[str, Any]:
        try:
            self.engine()
        except ServiceError as error:
            progress = self._progress
            state = {"ready": False, "stage": progress.stage, "progress": progress.fraction, "notice": progress.notice}
            stage = "stopping" if error.code == "shutdown" else "failed"
            return state if error.code == "loading" else state | {"stage": stage, "error": str(error)}
        return {"ready": True} | self._description

    def _live(self, settings: Settings, load: Load) -> None:
        try:
            engine = load(settings, self._report)
            self._description = engine.describe() | {"mask_id": engine.config.blank_id}
            self._engine = engine
            log.info(
                "Ready: %s on %s (%s), threads: %d",
                engine.config.name,
                engine.backend_name,
                engine.kernel,
                engine.threads,
            )
        except LoadError as error:
            self._failure = str(error)
            log.error("%s", error)
        except Exception:
            self._failure = "Loading failed unexpectedly; the server's log has the cause."
            log.exception("Loading failed")
        finally:
            self._settled.set()
        if self._engine:
            self.scheduler.serve(self._engine.batcher)

    def _report(self, progress: Progress) -> None:
        if progress.stage != self._progress.stage:
            log.info("Loading: %s", progress.stage)
        self._progress = Progress(progress.stage, progress.fraction, progress.notice or self._progress.notice)
