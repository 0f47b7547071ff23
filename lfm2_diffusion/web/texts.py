"""`/api/classify` and `/api/extract`"""

from collections.abc import Iterator
from typing import Any

from flask import Blueprint, Response

from lfm2_diffusion.engine.job import Step
from lfm2_diffusion.tasks.classify import Classification
from lfm2_diffusion.tasks.extract.request import Extraction
from lfm2_diffusion.tasks.texts import AboutTexts
from lfm2_diffusion.web.body import read_body, validate
from lfm2_diffusion.web.encoding import json_line
from lfm2_diffusion.web.gate import Gate


def blueprint(gate: Gate) -> Blueprint:
    routes = Blueprint("texts", __name__)

    @routes.post("/api/classify")
    def classify() -> Response:
        return respond(validate(Classification, read_body()))

    @routes.post("/api/extract")
    def extract() -> Response:
        return respond(validate(Extraction, read_body()))

    def respond(asked: AboutTexts[Any]) -> Response:
        engine = gate.engine()

        def write(steps: Iterator[Step]) -> bytes:
            results = [asked.result(frame) for _, frame in sorted(steps, key=lambda step: step.answer)]
            return json_line({"model": engine.config.name, **asked.understood(), "results": results})

        return Response(
            gate.finish(gate.plan_each(asked.each_plan(engine.planner)), write), mimetype="application/json"
        )

    return routes
