"""Scores a running OpenAI-compatible server on GSM8K: zero-shot, greedy, by the last boxed or stated number.

    python benchmarks/gsm8k.py test.jsonl --mode speculative --replies replies.jsonl

The file is yours to supply: JSON lines (or an array) of `question` and `answer`, each answer ending in
`#### NUMBER`, as in github.com/openai/grade-school-math. A key is read from LFM2_API_KEY.
"""

import argparse
import json
import math
import os
import re
import sys
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

INSTRUCTION = "Solve the problem step by step, and put the final number in \\boxed{}."
NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")
ATTEMPTS = 30  # while the server is loading or full


@dataclass(frozen=True)
class Problem:
    question: str
    answer: Decimal


def final_number(text: str) -> Decimal | None:
    """The first number after the last `\\boxed` or `####`; failing that, the last number."""
    text = re.sub(r"\{,\}|,?\\[,!]", ",", text).replace("\\$", "$").replace("\N{MINUS SIGN}", "-")
    *before, after = re.split(r"\\boxed|####", text)
    numbers = (NUMBER.findall(after)[:1] if before else []) or NUMBER.findall(text)[-1:]
    return Decimal(re.sub("[,$]", "", numbers[0])) if numbers else None


def read_problems(path: Path) -> list[Problem]:
    text = path.read_text(encoding="utf-8-sig")
    is_array = text.lstrip().startswith("[")
    unit, lines = ("item", map(json.dumps, json.loads(text))) if is_array else ("line", iter(text.split("\n")))
    problems = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            question, answer = fields["question"].strip(), final_number(str(fields["answer"]))
        except (ValueError, KeyError, TypeError, AttributeError):
            question, answer = "", None
        if not question or answer is None:
            raise ValueError(f"{unit} {number} is not a JSON object with a question and a numeric answer")
        problems.append(Problem(question, answer))
    if not problems:
        raise ValueError("it holds no problems")
    return problems


def ask(url: str, body: dict[str, Any]) -> Any:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ.get('LFM2_API_KEY', 'none')}"}
    route = url.rstrip("/").removesuffix("/v1") + "/v1/chat/completions"
    request = urllib.request.Request(route, json.dumps(body).encode(), headers)
    for attempt in range(1, ATTEMPTS + 1):
        try:
            with urllib.request.urlopen(request, timeout=3600) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            if not (wait := error.headers.get("Retry-After", "")).isdigit() or attempt == ATTEMPTS:
                raise OSError(f"{error.code} {error.read(500).decode(errors='replace').strip()}") from None
            time.sleep(int(wait))
    raise AssertionError("The last attempt returns or raises.")


def solve(problem: Problem, arguments: argparse.Namespace) -> dict[str, Any]:
    body = {
        "model": arguments.model,
        "messages": [{"role": "user", "content": f"{INSTRUCTION}\n\n{problem.question}"}],
        "temperature": 0,
        "max_tokens": arguments.max_tokens,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    began = time.perf_counter()
    reply = ask(arguments.url, body | ({"mode": arguments.mode} if arguments.mode else {}))
    [choice] = reply["choices"]
    text = choice["message"]["content"] or ""
    return {
        "model": reply["model"],
        "question": problem.question,
        "answer": str(problem.answer),
        "reply": text,
        "right": final_number(text) == problem.answer,
        "cut": choice["finish_reason"] == "length",
        "tokens": reply["usage"]["completion_tokens"],
        "seconds": time.perf_counter() - began,
    }


def summary(results: list[dict[str, Any]]) -> str:
    right, cut, tokens, seconds = (sum(row[name] for row in results) for name in ("right", "cut", "tokens", "seconds"))
    share = right / len(results)
    error = math.sqrt(share * (1 - share) / len(results))
    return (
        f"{results[0]['model']}: {right} of {len(results)} right, {share:.1%} (standard error {error:.1%}); "
        f"{cut} cut at the length limit; {tokens / seconds:.1f} tokens a second"
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:7860")
    parser.add_argument("--model", default="default", help="for servers that need its name")
    parser.add_argument("--mode", choices=["diffusion", "ar", "speculative"])
    parser.add_argument("--max-tokens", type=positive, default=512)
    parser.add_argument("--limit", type=positive, help="score only this many problems, from the top")
    parser.add_argument("--replies", type=Path, default=Path(os.devnull), help="a file to append each result to")
    arguments = parser.parse_args()
    try:
        problems = read_problems(arguments.file)[: arguments.limit]
    except (OSError, ValueError) as error:
        sys.exit(f"{arguments.file} cannot be read: {error}.")

    results = []
    try:
        with arguments.replies.open("a", encoding="utf-8") as replies:
            for problem in problems:
                results.append(solve(problem, arguments))
                print(json.dumps(results[-1]), file=replies, flush=True)
                print(f"{len(results)}/{len(problems)} {'right' if results[-1]['right'] else 'wrong'}", file=sys.stderr)
    except (OSError, ValueError, KeyboardInterrupt) as error:
        sys.exit(f"Stopped after {len(results)} of {len(problems)} problems: {str(error) or 'interrupted'}")
    finally:
        if results:
            print(summary(results))


if __name__ == "__main__":
    main()
