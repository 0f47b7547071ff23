"""Health and readiness, which never wait for the model."""

from flask import Blueprint
from flask.typing import ResponseReturnValue

from lfm2_diffusion.engine.service import Service
from lfm2_diffusion.settings import Settings

NO_STORE = {"Cache-Control": "no-store"}


def blueprint(settings: Settings, service: Service) -> Blueprint:
    routes = Blueprint("probes", __name__)

    @routes.get("/health")
    def health() -> ResponseReturnValue:
        service.engine()
        return {"status": "ok"}, NO_STORE

    @routes.get("/api/ready")
    def ready() -> ResponseReturnValue:
        state = service.readiness()
        return state | {"auth": settings.api_key is not None}, 200 if state["ready"] else 503, NO_STORE

    return routes
