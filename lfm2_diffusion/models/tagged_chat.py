"""The chat format and the defaults of the encoders that have learnt to chat: turns in tags, and padding after them."""

import re
from typing import NamedTuple, Self

from lfm2_diffusion.decoding.denoiser import Denoiser
from lfm2_diffusion.decoding.masked.bidirectional import Bidirectional
from lfm2_diffusion.errors import LoadError, RequestError
from lfm2_diffusion.models.config import SPACE_STEPS, ModelConfig
from lfm2_diffusion.models.source import Source
from lfm2_diffusion.models.wording import MASKED_CHAT
from lfm2_diffusion.text.chat import ChatTemplate
from lfm2_diffusion.text.tokenizer import Tokenizer

MARKERS = ("[/Answer]", "[Question]", "[SYS]")
TAGS = re.compile(r"\[/?(?:Question|Answer|SYS)\]")
# The states of the words before a block change as it fills. The reach bounds what a long prompt costs.
REFRESH_PASSES, REFRESH_REACH = 3, 96
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% set tag = {'system': 'SYS', 'user': 'Question', 'assistant': 'Answer'}[message.role] %}"
    "[{{ tag }}]\n{{ message.content }}\n[/{{ tag }}]\n\n{% endfor %}{{ '[Answer]\\n' }}"
)


class Controls(NamedTuple):
    start_id: int
    mask_id: int
    pad_id: int
    end_id: int

    @classmethod
    def of(cls, tokenizer: Tokenizer, *spellings: str) -> Self:
        try:
            return cls(*(tokenizer.control_ids[spelling] for spelling in spellings))
        except KeyError as error:
            raise LoadError(f"tokenizer.json has no {error.args[0]}: use the one that came with the weights.") from None


def read(
    source: Source, tokenizer: Tokenizer, controls: Controls, vocab_size: int, context: int, system: str | None = None
) -> tuple[ChatTemplate, ModelConfig]:
    """The checkpoint's own template takes the place of ours."""
    _, mask_id, pad_id, end_id = controls
    chat, closing = _chat_template(source, tokenizer, controls, system)
    closing_ids, is_tagged = tuple(tokenizer.encode_marked(closing)), closing.strip() == MARKERS[0]
    turn_end = next((token for token in closing_ids if token in tokenizer.control_ids.values()), None)
    marker = closing.strip() if turn_end is None and len(closing.strip()) > 1 else None
    late_ids = frozenset(token for token in closing_ids if marker and tokenizer.decode([token]).strip())
    return chat, ModelConfig(
        name=source.name,
        scheme=Bidirectional(
            Denoiser(mask_id), refresh_passes=REFRESH_PASSES, refresh_reach=REFRESH_REACH, late_ids=late_ids
        ),
        wording=MASKED_CHAT,
        vocab_size=vocab_size,
        blank_id=mask_id,
        # The model pads its canvas, so padding must stay allowed.
        eos_token_ids=source.eos_token_ids((turn_end, pad_id, end_id), vocab_size),
        padding_ids=(pad_id, end_id) if marker else (pad_id,) if turn_end not in (None, pad_id) else (),
        suppress_tokens=(mask_id,),
        end_markers=MARKERS if is_tagged else (marker,) if marker else (),
        closing_ids=closing_ids or (end_id,),
        tidy=is_tagged,
        open_ended_tokens=512,
        block_size=16,
        steps_per_token=1.0,
        space_steps=SPACE_STEPS,
        max_canvas=512,
        max_model_len=context,
    )


def _chat_template(
    source: Source, tokenizer: Tokenizer, controls: Controls, system: str | None
) -> tuple[ChatTemplate, str]:
    """With what it writes after an answer."""
    template = source.template() or TEMPLATE
    stated = {name: spelling for name, spelling in source.tokenizer_config.spellings.items() if spelling}
    spellings = {
        "bos_token": tokenizer.piece(controls.start_id),
        "eos_token": tokenizer.piece(controls.end_id),
    } | stated
    chat = ChatTemplate(tokenizer, template, spellings, system)
    try:
        closing, first_ids = chat.closing(), chat.encode([("user", "Hi")], {})[:1]
    except RequestError as error:
        raise LoadError(
            f"The chat template cannot write a question and its answer: mend or delete it. {error}"
        ) from None
    if closing.strip().startswith(MARKERS[0]):  # some templates open the next answer unasked
        closing = closing.partition("[Answer]")[0]
        if first_ids != [controls.start_id]:  # the released one leaves that to the tokenizer
            chat = ChatTemplate(tokenizer, "{{ bos_token }}" + template, spellings, system)
        chat.plain_tags = TAGS
    return chat, closing
