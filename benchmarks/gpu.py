"""Checks the cuda backend against the float one, and times its block pass against `transformers` in bfloat16.

python -m benchmarks.gpu build/random-lfm2 build/random-nemotron
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Lfm2Config, Ministral3Config

from lfm2_diffusion.backends.backend import Backend
from lfm2_diffusion.backends.cuda import CudaBackend, require_gpu
from lfm2_diffusion.backends.passes import Pass
from lfm2_diffusion.backends.torch_backend import TorchBackend
from lfm2_diffusion.engine.timing import medians, random_pass
from lfm2_diffusion.models.opening import open_model
from tests.passes import logits_of

PROMPT_ROWS, BLOCK_ROWS, ANSWERS = 128, 32, 8
ROUNDS, PASSES_A_ROUND = 9, 10
HEADING = """\
| Checkpoint | `transformers`, ms | Ours, ms | Speed | Error in bfloat16 | Error in float32 | 8 answers against 1 |
|---|--:|--:|--:|--:|--:|--:|"""


def block_pass(backend: Backend, vocab_size: int) -> Callable[[], Tensor]:
    """After a cached prompt. It has run twice, so that on a GPU the next call is a replay."""
    length = PROMPT_ROWS + BLOCK_ROWS
    cache = backend.new_cache(length)
    logits_of(backend, cache, random_pass(PROMPT_ROWS, vocab_size))
    block = Pass(random_pass(BLOCK_ROWS, vocab_size).ids, PROMPT_ROWS, [length] * BLOCK_ROWS, range(BLOCK_ROWS))
    run = partial(logits_of, backend, cache, block)
    run()
    run()
    return run


def batch_of(backend: Backend, answers: int) -> Callable[[], object]:
    """A block for each, with its tokens chosen. Likewise it has run twice."""
    length = PROMPT_ROWS + BLOCK_ROWS
    block = Pass([1] * BLOCK_ROWS, PROMPT_ROWS, [length] * BLOCK_ROWS, range(BLOCK_ROWS))
    run = partial(backend.run, [(backend.new_cache(length), block) for _ in range(answers)])
    run()
    run()
    return run


def library_pass(folder: Path) -> Callable[[], object]:
    """The same shape, uncompiled. It is spared the prompt, for which its LFM2 has no bidirectional cache."""
    stored = json.loads((folder / "config.json").read_bytes())
    config = (Lfm2Config if stored.pop("model_type") == "lfm2" else Ministral3Config)(**stored)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.randint(config.vocab_size, (1, BLOCK_ROWS))
    return torch.inference_mode()(partial(model, ids, use_cache=False))


def repeat(run: Callable[[], object]) -> None:
    for _ in range(PASSES_A_ROUND):
        run()
        torch.cuda.synchronize()


def table_row(folder: Path) -> str:
    checkpoint = open_model(str(folder), lambda _: None)
    network, weights, vocab_size = checkpoint.network, checkpoint.weights, checkpoint.config.vocab_size
    expected = block_pass(TorchBackend(network, weights, ()), vocab_size)()
    exact = block_pass(CudaBackend(network, weights, (), torch.float32), vocab_size)().cpu()
    ours = block_pass(backend := CudaBackend(network, weights, ()), vocab_size)
    errors = [float((found - expected).norm() / expected.norm()) for found in (ours().cpu(), exact)]
    seconds = medians({"theirs": partial(repeat, library_pass(folder)), "ours": partial(repeat, ours)}, ROUNDS)
    slow, fast = (1000 * seconds[name] / PASSES_A_ROUND for name in ("theirs", "ours"))
    one, many = medians({count: partial(repeat, batch_of(backend, count)) for count in (1, ANSWERS)}, ROUNDS).values()
    row = f"| {folder.name} | {slow:.2f} | {fast:.2f} | {slow / fast:.1f}x | {errors[0]:.3f} | {errors[1]:.0e} |"
    return f"{row} {ANSWERS * one / many:.1f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="checkpoints of LFM2 or Nemotron")
    folders = parser.parse_args().folders
    require_gpu()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n{HEADING}")
    for folder in folders:
        print(table_row(folder), flush=True)


if __name__ == "__main__":
    main()
