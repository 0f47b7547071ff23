"""Fields of OpenAI and vLLM that would change the answer, and that we cannot honour."""

from collections.abc import Mapping
from typing import Any

from lfm2_diffusion.errors import RequestError

Harmless = dict[str, tuple[object, ...]]  # by field, the values that change nothing. null always does.

HARMLESS: Harmless = {
    "bad_words": ([],),
    "allowed_token_ids": ([],),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "json_schema": (),
    "grammar": ("",),
    "functions": ([],),
    "function_call": ("auto", "none"),
    "web_search_options": (),
    "modalities": (["text"], []),
    "audio": (),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "include_stop_str_in_output": (False,),
    "chat_template": (),
    "add_generation_prompt": (True,),
}
# These cannot change a greedy answer.
HARMLESS_WHEN_SAMPLING: Harmless = {"typical_p": (1,)}

# What one route takes and another cannot.
NOT_IN_V1: Harmless = {"details": (False,), "delta": (False,)}
NOT_IN_CHAT: Harmless = NOT_IN_V1 | {"echo": (False,), "suffix": ("",)}
NOT_IN_COMPLETIONS: Harmless = NOT_IN_V1 | {"top_logprobs": (0,), "tool_choice": ("auto", "none")}
NOT_IN_RESPONSES: Harmless = {
    "messages": ([],),
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logprob_token_ids": ([],),
    "diffusing": (False,),
    "vllm_xargs": ({},),
}


def refuse_unsupported(fields: Mapping[str, Any], *, is_chat: bool, sampling: bool, choices: int) -> None:
    harmless = HARMLESS | (NOT_IN_CHAT if is_chat else NOT_IN_COMPLETIONS)
    harmless |= HARMLESS_WHEN_SAMPLING | {"best_of": (1, choices)} if sampling else {}
    if fields.get("continue_final_message"):
        del harmless["add_generation_prompt"]
    refuse_fields(fields, harmless)


def refuse_fields(fields: Mapping[str, Any], harmless: Harmless) -> None:
    for name, values in harmless.items():
        if fields.get(name) is not None and fields[name] not in values:
            raise RequestError(name, f"This route cannot honour {name}. Leave it out.")
