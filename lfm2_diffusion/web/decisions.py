"""`POST /v1/systemone`, the protocol of vLLM's decision server and of `typesafe-sdk`."""

from collections.abc import Iterator
from typing import cast

from flask import Blueprint, Response, request
from werkzeug.exceptions import UnprocessableEntity

from lfm2_diffusion.engine.job import Step
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.tasks.decide import Answers, Questionnaire
from lfm2_diffusion.web.body import read_body, validate
from lfm2_diffusion.web.encoding import json_line
from lfm2_diffusion.web.gate import Gate


def blueprint(gate: Gate) -> Blueprint:
    routes = Blueprint("decisions", __name__)

    @routes.post("/v1/systemone")
    def decide() -> Response:
        if request.mimetype == "multipart/form-data":
            raise UnprocessableEntity("images are not supported, as the model reads only text: send plain JSON.")
        body = read_body()
        try:
            asked, engine = validate(Questionnaire, body), gate.engine()
            plan = gate.plan(lambda: asked.plan(engine.planner))
        except RequestError as error:
            raise UnprocessableEntity(str(error)) from None

        def write(steps: Iterator[Step]) -> bytes:
            [(_, frame)] = steps
            answers = asked.answers(cast(Answers, frame.result))
            skipped = [name for name, answer in answers.items() if not answer]
            if request.user_agent.string.startswith("typesafe-"):  # it rejects a whole reply that has a null answer
                answers = {name: answer for name, answer in answers.items() if answer}
            usage = {"input_tokens": len(plan.prompt.ids), "output_tokens": 0}
            reply = {"model": engine.config.name, "answers": answers, "usage": usage}
            return json_line(reply | {"diagnostics": {"skipped": skipped}})

        return Response(gate.finish([plan], write), mimetype="application/json")

    return routes
