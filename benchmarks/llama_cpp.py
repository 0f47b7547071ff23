"""llama.cpp's server on the same weights, as Q8_0. `build_llama_cpp.sh` builds it for this CPU."""

import json
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
from safetensors.torch import load_file

from tests.serving import eventually

NAME = "llama.cpp"
POSITIONS = 1024  # for each client


def write_gguf(folder: Path, out: Path) -> None:
    """From SmolLM2's folder."""
    import gguf  # only in benchmarks/requirements.txt

    config, tokenizer = (json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "tokenizer"))
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocab_size = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    control, kinds = {token["id"] for token in tokenizer["added_tokens"]}, gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(vocab_size)
    writer.add_token_types([kinds.CONTROL if token in control else kinds.NORMAL for token in range(len(vocab_size))])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring pairs, not halves
            tensor = tensor.view(count, 2, -1, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
        values, kind = tensor.float().numpy(), gguf.GGMLQuantizationType.Q8_0 if tensor.ndim == 2 else None
        stored = gguf.quantize(values, kind) if kind else values
        writer.add_tensor(names.get_name(name, (".weight",)), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def serve(program: Path, model: Path, threads: int, clients: int) -> Iterator[str]:
    """Yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {"-m": model, "-t": threads, "-np": clients, "-c": clients * POSITIONS, "--port": port, "--cache-ram": 0}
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
            yield url
        finally:
            process.kill()


def ask(url: str, prompt_ids: Sequence[int], max_tokens: int, **fields: object) -> dict[str, object]:
    """Greedy and not streamed. The end token does not count, as it does not in our `usage`."""
    body = {"prompt": prompt_ids, "n_predict": max_tokens, "temperature": 0, "top_k": 1, "cache_prompt": False}
    response = requests.post(f"{url}/completion", json=body | fields, timeout=600)
    response.raise_for_status()
    reply = response.json()
    passes = reply["tokens_predicted"]
    return {"tokens": passes - (reply["stop_type"] == "eos"), "passes": passes, "text": reply["content"].strip()}
