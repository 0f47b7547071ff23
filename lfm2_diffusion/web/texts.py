"""`/api/classify`"""

from collections.abc import Iterator

from flask import Blueprint, Response

from lfm2_diffusion.engine.job import Step
from lfm2_diffusion.tasks.classify import Classification
from lfm2_diffusion.web.body import read_body, validate
from lfm2_diffusion.web.encoding import json_line
from lfm2_diffusion.web.gate import Gate
from lfm2_diffusion.web.lines import ClassifyReply


def blueprint(gate: Gate) -> Blueprint:
    routes = Blueprint("classify", __name__)

    @routes.post("/api/classify")
    def classify() -> Response:
        asked, engine = validate(Classification, read_body()), gate.engine()

        def write(steps: Iterator[Step]) -> bytes:
            frames = [frame for _, frame in sorted(steps, key=lambda step: step.answer)]
            return json_line(ClassifyReply(model=engine.config.name, results=asked.results(frames)))

        return Response(gate.finish(gate.plan(lambda: asked.plans(engine.planner)), write), mimetype="application/json")

    return routes
