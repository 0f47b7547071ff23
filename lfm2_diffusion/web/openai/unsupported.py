"""Fields of OpenAI and vLLM that would change the answer, and that we cannot honour."""

from collections.abc import Mapping
from typing import Any

from lfm2_diffusion.errors import RequestError

# By field, the values that change nothing. null always does.
HARMLESS: dict[str, tuple[object, ...]] = {
    "bad_words": ([],),
    "allowed_token_ids": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "json_schema": (),
    "grammar": ("",),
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
HARMLESS_WHEN_SAMPLING: dict[str, tuple[object, ...]] = {"typical_p": (1,)}


def refuse_unsupported(fields: Mapping[str, Any], *, sampling: bool, choices: int) -> None:
    harmless = HARMLESS | (HARMLESS_WHEN_SAMPLING | {"best_of": (1, choices)} if sampling else {})
    if fields.get("continue_final_message"):
        del harmless["add_generation_prompt"]
    if "messages" in fields:
        harmless["echo"] = (False,)
    for name, values in harmless.items():
        if fields.get(name) is not None and fields[name] not in values:
            raise RequestError(name, f"This server cannot honour {name}. Leave it out.")
