"""The routes under /v1."""

import time
from typing import Any

from flask import Blueprint, Response

from lfm2_diffusion.decoding.plan import Plan
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.web.body import read_body, validate
from lfm2_diffusion.web.gate import Gate
from lfm2_diffusion.web.openai.bodies import Body, ChatBody, CompletionBody
from lfm2_diffusion.web.openai.replies import Reply
from lfm2_diffusion.web.openai.responses import RENAMED, ResponseReply, ResponsesBody
from lfm2_diffusion.web.openai.unsupported import refuse_unsupported


def blueprint(gate: Gate) -> Blueprint:
    routes = Blueprint("openai", __name__, url_prefix="/v1")
    started = int(time.time())

    @routes.get("/models")
    def models() -> dict[str, Any]:
        return {"object": "list", "data": [model()]}

    @routes.get("/models/<path:name>")
    def model(name: str = "") -> dict[str, Any]:
        """Any name finds the one model."""
        engine = gate.engine()
        return {
            "id": engine.config.name,
            "object": "model",
            "created": started,
            "owned_by": "lfm2-diffusion",
            "root": engine.config.name,
            "max_model_len": engine.planner.usable_length,
        }

    @routes.post("/chat/completions")
    def chat() -> Response:
        return complete(read_completion(ChatBody, read_body()))

    @routes.post("/completions")
    def completions() -> Response:
        return complete(read_completion(CompletionBody, read_body()))

    @routes.post("/responses")
    def responses() -> Response:
        asked, engine = validate(ResponsesBody, read_body()), gate.engine()
        try:
            body = read_completion(ChatBody, asked.as_chat())
            plans = gate.plan(lambda: body.plans(engine))
        except RequestError as error:
            error.field = (
                error.field if error.field in (asked.model_extra or ()) else RENAMED.get(error.field, error.field)
            )
            raise
        return respond(body, plans, ResponseReply(engine.config.name, asked, body, plans[0]))

    def complete(body: Body) -> Response:
        engine = gate.engine()
        plans = gate.plan(lambda: body.plans(engine))
        return respond(body, plans, Reply(engine, body, plans))

    def respond(body: Body, plans: list[Plan], reply: Reply | ResponseReply) -> Response:
        if body.stream:
            return gate.stream(plans, reply.stream, "text/event-stream")
        return Response(gate.finish(plans, reply.whole), mimetype="application/json")

    return routes


def read_completion(model: type[Body], fields: dict[str, Any]) -> Body:
    """Raises `RequestError`."""
    try:
        body = validate(model, fields)
    except RequestError as error:
        if error.field == "vllm_xargs":
            error.field = "read"
        raise
    refuse_unsupported(fields, is_chat=model is ChatBody, sampling=body.temperature > 0, choices=body.n)
    return body
