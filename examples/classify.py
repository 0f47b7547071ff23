"""Classifies a text with one diffusion read: the answer is laid out with a mask where the label goes.

    python examples/classify.py "I was charged twice." billing shipping other \\
        --tokenizer HuggingFaceTB/SmolLM2-360M-Instruct

Needs `pip install openai`, and a running server.
"""

import argparse
import json
import math
import os
import sys
import urllib.request
from pathlib import Path

from openai import OpenAI
from tokenizers import Tokenizer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("text")
parser.add_argument("labels", nargs="+", help="words of one token each")
parser.add_argument("--tokenizer", required=True, help="the served model's Hub id or folder")
parser.add_argument("--url", default="http://127.0.0.1:7860")
arguments = parser.parse_args()

file = Path(arguments.tokenizer, "tokenizer.json")
tokenizer = Tokenizer.from_file(str(file)) if file.exists() else Tokenizer.from_pretrained(arguments.tokenizer)
with urllib.request.urlopen(f"{arguments.url}/api/ready") as response:
    mask_id = json.load(response)["mask_id"]


def encode(text: str) -> list[int]:
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False).ids
    return ids


labels = {}
for label in arguments.labels:
    if len(ids := encode(f" {label}")) != 1:
        sys.exit(f"The label {label!r} is {len(ids)} tokens. Choose a word of one.")
    labels[ids[0]] = label

lead = encode("This text is about")
client = OpenAI(base_url=f"{arguments.url}/v1", api_key=os.environ.get("LFM2_API_KEY", "none"))
reply = client.chat.completions.create(
    model="any",
    messages=[{"role": "user", "content": f"Text: {arguments.text}\n\nIs it about {' or '.join(arguments.labels)}?"}],
    logprobs=True,
    extra_body={
        "logprob_token_ids": list(labels),
        "return_tokens_as_token_ids": True,
        "vllm_xargs": {
            "diffusion_seed_canvas": [*lead, mask_id, *encode(".")],
            "diffusion_read_only": True,
            "diffusion_constrained": True,  # the probabilities of the labels add up to 1
        },
    },
)
slot = reply.choices[0].logprobs.content[len(lead)]
for entry in sorted(slot.top_logprobs, key=lambda entry: -entry.logprob):
    print(f"{math.exp(entry.logprob):.3f} {labels[int(entry.token.removeprefix('token_id:'))]}")
