"""vLLM's `/tokenize` and `/detokenize`."""

from typing import Any

from flask import Blueprint
from pydantic import Field

from lfm2_diffusion.engine.engine import Engine
from lfm2_diffusion.errors import RequestError
from lfm2_diffusion.request.checks import check_ids
from lfm2_diffusion.request.request import Request
from lfm2_diffusion.web.body import read_body, validate
from lfm2_diffusion.web.gate import Gate
from lfm2_diffusion.web.openai.bodies import ChatMessages, Lenient, chat_of
from lfm2_diffusion.web.openai.reads import Integers
from lfm2_diffusion.web.openai.tools import MAX_TOOLS


class TokenizeBody(Lenient):
    """A `prompt` as `/v1/completions` reads it, or `messages` as `/v1/chat/completions` does."""

    prompt: str | None = None
    messages: ChatMessages = Field(default=[])
    tools: list[dict[str, Any]] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    add_special_tokens: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})
    return_token_strs: bool = False

    def ids(self, engine: Engine) -> list[int]:
        if (self.prompt is None) == (not self.messages):
            raise RequestError("prompt", "Give prompt or messages, and not both.")
        if self.prompt is not None:
            return engine.tokenizer.encode_raw(self.prompt, self.add_special_tokens)
        messages = tuple(message.message() for message in self.messages)
        request = Request(messages=messages, max_tokens=1, continue_final_message=self.continue_final_message)
        options = self.chat_template_kwargs | (
            {"tools": self.tools} if self.tools and engine.planner.chat.call_form else {}
        )
        return list(engine.plan(request, chat_of(self.messages, options)).prompt.ids)


class DetokenizeBody(Lenient):
    tokens: Integers


def blueprint(gate: Gate) -> Blueprint:
    routes = Blueprint("tokens", __name__)

    @routes.post("/tokenize")
    def tokenize() -> dict[str, Any]:
        body, engine = validate(TokenizeBody, read_body()), gate.engine()
        ids = gate.plan(lambda: body.ids(engine))
        pieces = list(map(engine.tokenizer.piece, ids)) if body.return_token_strs else None
        return {"count": len(ids), "max_model_len": engine.planner.usable_length, "tokens": ids, "token_strs": pieces}

    @routes.post("/detokenize")
    def detokenize() -> dict[str, str]:
        body, engine = validate(DetokenizeBody, read_body()), gate.engine()
        check_ids(engine.config, "tokens", body.tokens)
        return {"prompt": b"".join(map(engine.tokenizer.spelling, body.tokens)).decode(errors="replace")}

    return routes
