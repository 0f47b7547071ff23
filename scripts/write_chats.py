"""Writes `lfm2_diffusion/engine/chats.json`: our prompts, each with an answer that SmolLM2 samples under transformers.

python scripts/write_chats.py
"""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lfm2_diffusion.models.conversion import Conversion
from lfm2_diffusion.models.presets import PRESETS
from lfm2_diffusion.quantization.samples import CHATS, MAX_ANSWER_TOKENS

TEMPERATURE = 0.7  # greedy text would hold only positions where the model is sure, and flatter int8

# A small CPU budget takes only the first few, so those are the most unlike. Turns alternate, from the user.
CALIBRATION = [
    ["Explain how tides work, and why there are two a day."],
    ["Write a Python function that counts the words in a file."],
    ["A train covers 315 km in 3.5 hours. What is its speed? Show the steps."],
    ["Suggest a soup.", "Lentil soup is quick and cheap.", "Give me the recipe as a numbered list."],
    ["Écris trois phrases sur la ville de Lyon."],
    ["Write a short poem about a lighthouse in winter."],
    ['Turn this into JSON: "3 apples at $0.40, 2 loaves at $2.15".'],
    ["Draft a polite email that moves a meeting to Thursday."],
]
HELD_OUT = [
    ["How does a vaccine train the immune system?"],
    ["Give five tips for a first job interview."],
    ["Write a JavaScript function that removes duplicates from an array."],
    ["What caused the fall of the Western Roman Empire?"],
    ["Compare cats and dogs as pets for a small flat."],
    ["Tell a short story about a robot that learns to paint."],
    ["Explain compound interest with an example."],
    ["How do I mend a flat bicycle tyre?"],
    ["Describe the water cycle in detail."],
    ["What is the difference between TCP and UDP? Explain each."],
    ["Plan a two-day trip to Kyoto."],
    ["Solve 3x + 7 = 31 step by step."],
    ["Why do leaves change colour in autumn?"],
    ["Write an SQL query for the ten best-selling products, and explain it."],
    ["I like chess.", "It is a fine game.", "How can I get better at it?"],
    ["Summarise the plot of Hamlet."],
    ["What are the good and bad sides of working from home?"],
    ["Explain what a black hole is to a child."],
    ["Write a product description for a steel water bottle."],
    ["How is cheese made?"],
    ["Describe las cuatro estaciones del año."],
    ["What should I check before buying a used car?"],
    ["Explain how binary search works and why it is fast."],
    ["Write a thank-you letter to a teacher."],
    ["How do earthquakes happen, and how are they measured?"],
    ["Give a weekly exercise plan for a beginner."],
    ["What is inflation, and what do central banks do about it?"],
    ["Describe a market in the early morning."],
    ["How do I look after a tomato plant?"],
    ["Explain the rules of tennis scoring."],
    ["List the planets, with one fact about each."],
    ["How does git rebase differ from git merge?"],
]


def main() -> None:
    smol = PRESETS["smol"]
    tokenizer = AutoTokenizer.from_pretrained(smol.repo, revision=smol.revision, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(smol.repo, revision=smol.revision, dtype=torch.float32)
    chats = [
        [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(turns)]
        for turns in CALIBRATION + HELD_OUT
    ]
    system = Conversion.of(PRESETS["smol"].conversion).system
    with_system = [[{"role": "system", "content": system}, *messages] for messages in chats]
    batch = tokenizer.apply_chat_template(with_system, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    ids = model.generate(**batch, max_new_tokens=MAX_ANSWER_TOKENS, do_sample=True, temperature=TEMPERATURE)
    answers = tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    written = [{"messages": messages, "answer": answer} for messages, answer in zip(chats, answers, strict=True)]
    contents = {
        "source": f"The answers were written by {smol.repo} (scripts/write_chats.py), and may be wrong.",
        "calibration": written[: len(CALIBRATION)],
        "held_out": written[len(CALIBRATION) :],
    }
    CHATS.write_text(json.dumps(contents, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
