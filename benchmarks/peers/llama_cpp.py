"""llama.cpp's server on the same weights. `build_llama_cpp.sh` builds it for this CPU."""

import json
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import requests
from safetensors.torch import load_file

from lfm2_diffusion.models.files import weight_files
from tests.serving import eventually

NAME = "llama.cpp"
POSITIONS = 2048  # for each client
WEIGHTS = ("Q8_0", "Q4_0")
NGRAM_DRAFTS = {"--spec-type": "ngram-simple", "--spec-ngram-simple-size-n": 3, "--spec-ngram-simple-size-m": 8}


class Setting(NamedTuple):
    weights: str = "Q8_0"
    drafts: bool = False
    clients: int = 1

    def __str__(self) -> str:
        return self.weights + " with n-grams" * self.drafts


class Server(NamedTuple):
    url: str
    pid: int


def write_gguf(folder: Path, out: Path, weights: str) -> None:
    """From the folder of a SmolLM2, or of another Llama with plain rotary and a byte-level tokenizer.

    The embedding, which is also the head, stays Q8_0.
    """
    import gguf  # only in benchmarks/requirements.txt

    config, tokenizer = (json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "tokenizer"))
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if config["model_type"] != "llama" or rope.get("rope_type", rope.get("type", "default")) != "default":
        raise ValueError("Only a Llama with plain rotary can be written for llama.cpp here.")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(rope.get("rope_theta") or config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    control, kinds = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}, gguf.TokenType
    spellings = {token: spelling for spelling, token in tokenizer["model"]["vocab"].items()} | control
    vocab = [spellings.get(token, f"<unused{token}>") for token in range(config["vocab_size"])]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(vocab)
    writer.add_token_types([kinds.CONTROL if token in control else kinds.NORMAL for token in range(len(vocab))])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in (item for file in weight_files(folder) for item in load_file(folder / file).items()):
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring pairs, not halves
            tensor = tensor.view(count, 2, -1, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType["Q8_0" if "embed" in name else weights] if tensor.ndim == 2 else None
        values = tensor.float().numpy()
        stored = gguf.quantize(values, kind) if kind else values
        writer.add_tensor(names.get_name(name, (".weight",)), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def serve(program: Path, model: Path, threads: int, setting: Setting) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {"-m": model, "-t": threads, "--port": port, "--cache-ram": 0}
    options |= {"-np": setting.clients, "-c": setting.clients * POSITIONS} | (NGRAM_DRAFTS if setting.drafts else {})
    command = [str(program), "--host", "127.0.0.1", *(str(word) for option in options.items() for word in option)]
    url = f"http://127.0.0.1:{port}"

    def is_ready() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"This ended at once: {' '.join(command)}")
        with suppress(requests.ConnectionError):
            return requests.get(f"{url}/health", timeout=60).ok
        return False

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(is_ready)
            yield Server(url, process.pid)
        finally:
            process.kill()


def likeliest(url: str, ids: Sequence[int], count: int) -> dict[int, float]:
    """The logprobs of the likeliest tokens after `ids`, in that order."""
    body = {"prompt": list(ids), "n_predict": 1, "temperature": 0, "n_probs": count, "cache_prompt": True}
    # A token that is only part of a character would be held back, with its list.
    response = requests.post(f"{url}/completion", json=body | {"grammar": 'root ::= "a"'}, timeout=600)
    response.raise_for_status()
    [position] = response.json()["completion_probabilities"]
    return {token["id"]: token["logprob"] for token in position["top_logprobs"]}


def ask(url: str, prompt_ids: Sequence[int], max_tokens: int, **fields: object) -> dict[str, object]:
    """Greedy and not streamed. The end token does not count, as it does not in our `usage`."""
    body = {"prompt": prompt_ids, "n_predict": max_tokens, "temperature": 0, "top_k": 1, "cache_prompt": False}
    response = requests.post(f"{url}/completion", json=body | fields, timeout=600)
    response.raise_for_status()
    reply = response.json()
    written, accepted = reply["tokens_predicted"], reply["timings"].get("draft_n_accepted", 0)
    tokens = written - (reply["stop_type"] == "eos")
    return {"tokens": tokens, "passes": written - accepted, "text": reply["content"].strip()}
