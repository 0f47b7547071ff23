"""Both forms of `/api/generate`."""

from collections.abc import Iterator

import flask
from flask import Blueprint, Response
from flask.typing import ResponseReturnValue

from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.engine.job import Job, Place, Step
from lfm2_diffusion.request.noise import NoisedText, noise_order
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.text.detokenizer import slot_texts
from lfm2_diffusion.web.body import read_body, validate
from lfm2_diffusion.web.encoding import json_line
from lfm2_diffusion.web.errors import cut_short
from lfm2_diffusion.web.gate import Gate
from lfm2_diffusion.web.lines import NoiseReply, delta_line, done_line, first_line, frame_line
from lfm2_diffusion.web.space_query import read_query


def blueprint(gate: Gate) -> Blueprint:
    routes = Blueprint("ndjson", __name__)

    @routes.route("/api/generate", methods=["GET", "POST"])
    def generate() -> ResponseReturnValue:
        if flask.request.method == "POST":
            return respond(validate(Request, read_body()))
        if not flask.request.args.get("prompt", "").strip():
            return {"error": "empty prompt"}, 400  # the Space's reply, to the letter
        return respond(read_query(flask.request.args, gate.engine().config))

    @routes.post("/api/noise")
    def noise() -> Response:
        asked, engine = validate(NoisedText, read_body()), gate.engine()
        request = Request(canvas=(asked.text,), noise=1)
        ids = gate.plan(lambda: engine.plan(request)).original
        reply = NoiseReply(tokens=slot_texts(engine.tokenizer, ids), order=noise_order(ids, asked.seed))
        return Response(json_line(reply), mimetype="application/json")

    def respond(request: Request) -> Response:
        engine = gate.engine()
        plan = gate.plan(lambda: engine.plan(request, shows_canvas=request.stream))
        if request.stream:
            return gate.stream([plan], lambda job: _lines(engine, request, job), "application/x-ndjson")
        return Response(gate.finish([plan], lambda steps: _done(steps, flask.g.job)), mimetype="application/json")

    return routes


def _done(steps: Iterator[Step], job: Job) -> bytes:
    [(_, frame)] = steps
    return json_line(done_line(frame, job.plans[0], job.wait_seconds or 0))


def _lines(engine: Engine, request: Request, job: Job) -> Iterator[bytes]:
    [plan], piece = job.plans, engine.tokenizer.piece
    try:
        before = frame_line(engine.first_frame(plan), request.details, piece)
        first = first_line(before, engine, request, plan)
        for event in job.events():
            if isinstance(event, Place):
                yield json_line({**first, "queue": event.ahead} if event.ahead else first)
                continue
            line = frame_line(event.frame, request.details, piece)
            yield json_line(delta_line(line, before) if request.delta else line)
            before = line
            if event.frame.finish_reason:
                yield json_line(done_line(event.frame, plan, job.wait_seconds or 0))
    except Exception as error:
        yield json_line(cut_short(job, error).native())
