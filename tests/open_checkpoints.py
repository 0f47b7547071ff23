"""The open diffusion models in small, on random weights: each in its maker's files, beside the stock class."""

import json
from dataclasses import dataclass

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from benchmarks.random_checkpoint import random_tensors
from lfm2_diffusion.quantization.samples import read_chats

WORDS, TABLE_ROWS = 640, 700
QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
LLADA_TOKENS = ["<|endoftext|>", "<|startoftext|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HEADERS = (
    "<|startoftext|>{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}"
    "<|eot_id|>{% endfor %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"
)
LLADA_NAMES = {
    **{"model.embed_tokens": "model.transformer.wte", "model.norm": "model.transformer.ln_f"},
    **{"lm_head": "model.transformer.ff_out", "model.layers": "model.transformer.blocks"},
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ff_norm", "self_attn.o_proj": "attn_out"},
    **{"self_attn.": "", "mlp.gate_proj": "ff_proj", "mlp.down_proj": "ff_out", "mlp.": ""},
}


@dataclass(frozen=True)
class Kind:
    model_type: str
    stock: str
    mask: str
    grid: int = 0
    shifted: bool = False
    tied: bool = False
    tokenizer_json: str = "whole"  # or "stale", or "none"


KINDS = {
    "mdlm": Kind("a2d-qwen3", "Qwen3", "<|mask|>", tied=True),
    "bd3lm": Kind("a2d-qwen3", "Qwen3", "<|mask|>", grid=32, tied=True),
    "coder-mdlm": Kind("a2d-qwen2", "Qwen2", "<|mask|>", tied=True),
    "sdar": Kind("sdar", "Qwen3", "<|MASK|>", grid=4, tokenizer_json="stale"),
    "fast": Kind("Fast_dLLM_Qwen", "Qwen2", "|<MASK>|", grid=32, shifted=True, tied=True),
    "dream": Kind("Dream", "Qwen2", "<|mask|>", shifted=True, tokenizer_json="none"),
    "llada": Kind("llada", "Llama", "<|mdm_mask|>"),
}


def write(folder, name):
    """Returns the stock model that has the folder's weights."""
    kind, is_llada = KINDS[name], name == "llada"
    sizes = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2, "vocab_size": TABLE_ROWS}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 6 if is_llada else 2, "max_position_embeddings": 4096}
    sizes |= {"rope_theta": 5e5 if is_llada else 1e6, "rms_norm_eps": 1e-5 if is_llada else 1e-6}
    sizes |= {"tie_word_embeddings": kind.tied} | ({"head_dim": 16} if kind.stock == "Qwen3" else {})
    config = getattr(transformers, f"{kind.stock}Config")(**sizes, attn_implementation="eager")
    stock = getattr(transformers, f"{kind.stock}ForCausalLM")(config).eval().requires_grad_(False)
    tensors = random_tensors({key: tuple(value.shape) for key, value in stock.state_dict().items()})
    tensors["lm_head.weight"] *= 4  # some guesses must be sure
    if kind.tied:
        tensors["model.embed_tokens.weight"] = tensors["lm_head.weight"].clone()
    stock.load_state_dict(tensors)

    folder.mkdir(parents=True)
    mask_id = _write_tokenizer(folder, kind, LLADA_TOKENS if is_llada else QWEN_TOKENS)
    stated = sizes | {"sliding_window": 4096, "use_sliding_window": False, "rope_scaling": None}
    if name in ("sdar", "fast"):
        stated["bd_size"] = kind.grid
    if name == "fast":
        del tensors["lm_head.weight"]
    if is_llada:
        stated = {"d_model": 72, "mlp_hidden_size": 100, "n_layers": 2, "n_heads": 6, "n_kv_heads": None}
        stated |= {"embedding_size": TABLE_ROWS, "max_sequence_length": 4096, "rope_theta": 5e5, "block_type": "llama"}
        for ours, theirs in LLADA_NAMES.items():
            tensors = {key.replace(ours, theirs): tensor for key, tensor in tensors.items()}
    stated |= {"model_type": kind.model_type} | ({"mask_token_id": mask_id} if name in ("dream", "llada") else {})
    (folder / "config.json").write_text(json.dumps(stated | {"eos_token_id": WORDS}))
    save_file(tensors, folder / "model.safetensors")
    return stock


def _write_tokenizer(folder, kind, controls):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet, texts = pre_tokenizers.ByteLevel.alphabet(), [chat.answer for chat in read_chats().held_out]
    learner.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=WORDS, initial_alphabet=alphabet, show_progress=False)
    )
    learner.model.save(str(folder))
    learner.normalizer, learner.decoder = normalizers.NFC(), decoders.ByteLevel()

    added = [*controls, kind.mask]
    learner.add_special_tokens(added[:3])
    if kind.tokenizer_json == "whole":
        learner.add_tokens(added[3:])
    if kind.tokenizer_json != "none":
        learner.save(str(folder / "tokenizer.json"))
    decoder = {WORDS + at: {"content": token, "special": "think" not in token} for at, token in enumerate(added)}
    config = {"added_tokens_decoder": decoder, "tokenizer_class": "Qwen2Tokenizer"}
    if folder.name != "mdlm":  # one source found none there
        config["chat_template"] = CHATML if controls is QWEN_TOKENS else HEADERS
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return WORDS + len(controls)


def stock_logits(stock, kind, ids):
    """Row i is the network's own, before any shift."""
    blocks = torch.arange(len(ids)) // (kind.grid or len(ids))
    mask = torch.zeros(len(ids), len(ids)).masked_fill(blocks > blocks[:, None], -1e30)
    return stock(torch.tensor([ids]), attention_mask=mask[None, None]).logits[0]
