"""The README of a converted model, as the Hub shows it."""

import json
from pathlib import Path

from lfm2_diffusion.training.adapter import RANK
from lfm2_diffusion.training.evaluate import Evaluation
from lfm2_diffusion.training.folder import Record

CAUSAL = """\
With this LoRA on, the model fills masked tokens. With it off, the model is untouched, so it can verify what it drafts.
Do not merge it: it is no fine-tune."""
ENCODER = "With this LoRA, the encoder chats by masked diffusion. It is merged on loading, so it costs a pass nothing."
GIVEN = "Its maker gave the prompts and their answers."


def model_card(record: Record, evaluation: Evaluation | None, is_causal: bool) -> str:
    is_local = Path(record.base).is_absolute()
    name = Path(record.base).name if is_local else record.base
    header = ["library_name: peft", f"tags: [lora, diffusion{', speculative-decoding' * is_causal}]"]
    header += [] if is_local else [f"base_model: {json.dumps(record.base)}"]
    prompts = "its maker's prompts" if record.prompts else "prompts that it wrote too"
    figures = f"{evaluation.summary}\n\n" if evaluation else ""
    teacher = f"A model, `{Path(record.teacher).name.replace('`', '')}`," if record.teacher else "The base model"
    origin = f"{teacher} wrote the answers, to {prompts}." if is_causal or record.teacher else GIVEN
    return f"""---
{chr(10).join(header)}
---

# A diffusion adapter for `{name.replace("`", "")}`

{CAUSAL if is_causal else ENCODER}
Serve it with lfm2-diffusion, by this folder's path or its Hub id:

    lfm2-diffusion serve --model PATH_OR_ID

It has rank {RANK}, and was trained for {record.seconds / 60:.0f} minutes on {record.slots:,} slots
of {record.chats:,} chats. {origin}

{figures}It adds no knowledge and no safety training, and the base model's licence applies to what it writes.

<!-- `lfm2-diffusion convert` rewrites this card as long as it has this line. -->
"""
