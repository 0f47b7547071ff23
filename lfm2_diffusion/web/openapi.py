"""The OpenAPI document, from the models that check requests and the types of the lines."""

from functools import cache
from typing import Any

from pydantic import TypeAdapter

from lfm2_diffusion.request.noise import NoisedText
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.tasks.classify import Classification
from lfm2_diffusion.tasks.decide import Questionnaire
from lfm2_diffusion.tasks.extract.request import Extraction
from lfm2_diffusion.web.lines import (
    ClassifyReply,
    DeltaLine,
    DoneLine,
    ErrorLine,
    ExtractReply,
    FirstLine,
    FrameLine,
    NoiseReply,
)
from lfm2_diffusion.web.openai.bodies import ChatBody, CompletionBody
from lfm2_diffusion.web.openai.responses import ResponsesBody
from lfm2_diffusion.web.openai.tokens import DetokenizeBody, TokenizeBody
from lfm2_diffusion.web.space_query import OPTIONS

Json = dict[str, Any]

SCHEMAS = "#/components/schemas/"
TYPES = (
    Request,
    Classification,
    ClassifyReply,
    Extraction,
    ExtractReply,
    NoisedText,
    NoiseReply,
    Questionnaire,
    ChatBody,
    CompletionBody,
    ResponsesBody,
    TokenizeBody,
    DetokenizeBody,
    FirstLine,
    FrameLine,
    DeltaLine,
    DoneLine,
    ErrorLine,
)
OBJECT = {"type": "object"}
TEXT = {"type": "string"}
OPENAI_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "object", "required": ["message", "type", "param", "code"]}},
}
REFUSALS = {
    "400": "The request is wrong, or past a limit.",
    "401": "The API key is missing or wrong.",
    "403": "Another site's page made the request.",
    "413": "The body is too large.",
    "429": "The queue or the address's allowance is full. See Retry-After.",
    "503": "The model is loading, has failed, or is shutting down.",
}
KEY_IF_SET: list[Json] = [{"key": []}, {"header": []}, {}]


@cache
def document() -> Json:
    inputs: list[Any] = [(kind.__name__, "validation", TypeAdapter(kind)) for kind in TYPES]
    _, definitions = TypeAdapter.json_schemas(inputs, ref_template=SCHEMAS + "{model}")
    return {
        "openapi": "3.1.0",
        "info": {"title": "lfm2-diffusion", "version": "1"},
        "servers": [{"url": "."}],
        "paths": _native_paths() | _openai_paths(),
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
            },
        },
    }


def _native_paths() -> Json:
    line = {"anyOf": [_reference(kind) for kind in (FirstLine, FrameLine, DeltaLine, DoneLine, ErrorLine)]}
    media = {"application/x-ndjson": line, "application/json": _reference(DoneLine)}
    stream = _response("One JSON object a line, or without `stream` the last one alone.", media)
    noised = _response("The text's tokens.", {"application/json": _reference(NoiseReply)})
    classified, extracted = (
        _response("One result for each text.", {"application/json": _reference(kind)})
        for kind in (ClassifyReply, ExtractReply)
    )
    as_vllm = _response("As vLLM replies.", {"application/json": OBJECT})
    generate: Json = {"security": KEY_IF_SET, "responses": {"200": stream} | _refusals(_reference(ErrorLine))}
    query: list[Json] = [{"name": "prompt", "in": "query", "required": True, "schema": TEXT}]
    for name, option in OPTIONS.items():
        description = f"{option.meaning}, clamped to {option.low}-{option.high}."
        query.append({"name": name, "in": "query", "description": description, "schema": {"type": "number"}})
    probe = {
        "200": _response("The model takes work.", {"application/json": OBJECT}),
        "503": _response(REFUSALS["503"], {"application/json": OBJECT}),
    }
    metrics = {"200": _response("Prometheus's text format.", {"text/plain": TEXT})}
    return {
        "/api/generate": {
            "get": {"summary": "Stream an answer's frames, as the Space does", "parameters": query} | generate,
            "post": {"summary": "Stream an answer's frames", "requestBody": _body(Request)} | generate,
        },
        **{
            path: {
                "post": {
                    "summary": summary,
                    "requestBody": _body(kind),
                    **generate,
                    "responses": generate["responses"] | {"200": reply},
                }
            }
            for path, summary, kind, reply in [
                ("/api/classify", "Score labels for texts", Classification, classified),
                ("/api/extract", "Find the values of fields in texts", Extraction, extracted),
                ("/api/noise", "What noise would mask", NoisedText, noised),
                ("/tokenize", "Text to ids", TokenizeBody, as_vllm),
                ("/detokenize", "Ids to text", DetokenizeBody, as_vllm),
            ]
        },
        "/api/ready": {
            "get": {"summary": "The model with its defaults and limits, or its progress", "responses": probe}
        },
        "/health": {"get": {"summary": "Health", "responses": probe}},
        "/metrics": {"get": {"summary": "Metrics", "responses": metrics}},
    }


def _openai_paths() -> Json:
    def operation(summary: str, body: type | None = None) -> Json:
        media = {"application/json": OBJECT} | ({"text/event-stream": TEXT} if body else {})
        responses = {"200": _response("As OpenAI's API replies.", media)} | _refusals(OPENAI_ERROR)
        request = {"requestBody": _body(body)} if body else {}
        return {"summary": summary, "security": KEY_IF_SET, "responses": responses} | request

    name = {"name": "name", "in": "path", "required": True, "schema": TEXT}
    decide = operation("Answer typed questions about a state", Questionnaire)
    decide["responses"]["422"] = _response("A question is wrong, or past a limit.", {"application/json": OPENAI_ERROR})
    return {
        "/v1/systemone": {"post": decide},
        "/v1/models": {"get": operation("List the one model")},
        "/v1/models/{name}": {"get": operation("The one model, under any name") | {"parameters": [name]}},
        "/v1/chat/completions": {"post": operation("Answer a chat, or read a canvas", ChatBody)},
        "/v1/completions": {"post": operation("Continue text, fill its middle, or read a canvas", CompletionBody)},
        "/v1/responses": {"post": operation("Answer an input, and store nothing", ResponsesBody)},
    }


def _reference(kind: type) -> Json:
    return {"$ref": SCHEMAS + kind.__name__}


def _body(kind: type) -> Json:
    return {"required": True, "content": {"application/json": {"schema": _reference(kind)}}}


def _response(description: str, schemas: dict[str, Any]) -> Json:
    return {"description": description, "content": {media: {"schema": schema} for media, schema in schemas.items()}}


def _refusals(schema: Json) -> Json:
    return {status: _response(meaning, {"application/json": schema}) for status, meaning in REFUSALS.items()}
