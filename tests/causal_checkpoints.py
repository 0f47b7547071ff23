"""Causal chat models in small, on random weights, saved by `transformers` itself."""

import json

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from benchmarks.random_checkpoint import random_tensors
from lfm2_diffusion.models.qwen_tokenizer import PIECES
from lfm2_diffusion.quantization.samples import read_chats

TYPES = ("llama", "qwen2", "qwen3")
WORDS, TABLE_ROWS = 640, 700
UNUSED = [f"<|reserved_special_token_{number}|>" for number in range(3)]  # no template writes these

LLAMA3_TOKENS = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATES = {
    "llama": (
        "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
        "{{ m.content | trim }}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
    ),
    "qwen2": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nYou help.<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # Like Qwen3's: it thinks unless told not to, and only the last answer keeps its thought.
    "qwen3": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}{% set thought, end, answer = m.content.rpartition('</think>') %}"
        "{% if loop.last %}{{ '<think>\n' + thought.replace('<think>', '').strip('\n') + '\n</think>\n\n' }}{% endif %}"
        "{{ answer.lstrip('\n') }}{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is defined and enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"
        "{% endif %}"
    ),
}
# The three bands of Llama 3's scaling all fall within a head of 12.
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e3, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
OWN_CONFIG = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "rms_norm_eps": 1e-5},
    "qwen2": {"rope_theta": 1e6, "tie_word_embeddings": True},
    "qwen3": {"rope_theta": 1e6, "head_dim": 16},
}


def write(folder, model_type, seed=0, **changes):
    """Returns the model of `transformers` that has the folder's weights. `changes` are to its config."""
    is_llama = model_type == "llama"
    tokenizer = _byte_level(LLAMA3_TOKENS if is_llama else QWEN_TOKENS, thinks=model_type == "qwen3")
    if is_llama:
        tokenizer.post_processor = processors.TemplateProcessing(
            "<|begin_of_text|> $A", special_tokens=[("<|begin_of_text|>", WORDS)]
        )
        named = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
    else:
        named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    ends = {"bos_token_id": WORDS, "eos_token_id": tokenizer.token_to_id(named["eos_token"])}

    sizes = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2, "vocab_size": TABLE_ROWS}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 4096}
    stated = json.loads(json.dumps(sizes | ends | OWN_CONFIG[model_type] | changes))  # `transformers` edits it
    config = transformers.AutoConfig.for_model(model_type, **stated)
    stock = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    tensors = random_tensors({name: tuple(value.shape) for name, value in stock.state_dict().items()}, seed=seed)
    tensors["lm_head.weight"] *= 4  # some guesses must be sure
    tensors["lm_head.weight"][tokenizer.get_vocab_size() :] = 0  # as in a trained model, filler rows never win
    if config.tie_word_embeddings:
        tensors["model.embed_tokens.weight"] = tensors["lm_head.weight"]
    stock.load_state_dict(tensors)
    stock.save_pretrained(folder)

    kind = "PreTrainedTokenizerFast" if is_llama else "Qwen2Tokenizer"
    _save(folder, tokenizer, named | {"tokenizer_class": kind, "chat_template": TEMPLATES[model_type]})
    return stock


def _texts():
    return [chat.answer for chat in read_chats().held_out]


def _byte_level(controls, thinks):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(PIECES), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=WORDS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_texts(), trainer)
    tokenizer.add_special_tokens([*controls, *UNUSED])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>") if thinks])
    return tokenizer


def _save(folder, tokenizer, config):
    tokenizer.save(str(folder / "tokenizer.json"))
    added = {
        token_id: {"content": token.content, "special": token.special, "normalized": False}
        for token_id, token in tokenizer.get_added_tokens_decoder().items()
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": added}))
