"""Counts doubled words, as in "the the", under each preset of the page and under a tight step budget.

python -m benchmarks.presets http://127.0.0.1:7860
"""

import argparse
import json
from pathlib import Path
from typing import Any

import requests

from training.evaluate import doubled_words

PROMPTS = Path(__file__).parent.parent / "training/held_out.txt"
LENGTH = 64
# As in static/settings.js. What is left out is the model's default.
PRESETS: dict[str, dict[str, float]] = {
    "Careful": {"steps": LENGTH, "threshold": 1},
    "Balanced": {},
    "Fast": {"threshold": 0.6},
    "Tight: 8 steps": {"steps": 8},
}


def answer(url: str, prompt: str, settings: dict[str, float]) -> Any:
    body = {"prompt": prompt, "mode": "diffusion", "max_tokens": LENGTH, **settings}
    response = requests.post(f"{url}/api/generate", json=body, timeout=600)
    last = json.loads(response.content.splitlines()[-1])
    if "error" in last:
        raise SystemExit(last["error"])
    return last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--prompts", type=int, default=16, help="how many of the held-out prompts to ask")
    arguments = parser.parse_args()
    prompts = PROMPTS.read_text(encoding="utf-8").splitlines()[: arguments.prompts]

    print("| Preset | Tokens | Tokens a pass | Doubled words per 100 tokens |\n|---|--:|--:|--:|")
    for name, settings in PRESETS.items():
        answers = [answer(arguments.url.rstrip("/"), prompt, settings) for prompt in prompts]
        tokens, passes = (sum(done["usage"][count] for done in answers) for count in ("completion_tokens", "passes"))
        doubled = sum(doubled_words(done["text"]) for done in answers)
        print(f"| {name} | {tokens} | {tokens / passes:.2f} | {100 * doubled / tokens:.1f} |", flush=True)


if __name__ == "__main__":
    main()
