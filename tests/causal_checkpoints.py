"""Causal chat models in small, on random weights, saved by `transformers` itself."""

import json

import peft
import torch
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
ZEPHYR = (  # as TinyLlama has it
    "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + eos_token + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
)
LLAMA2 = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content.strip() + ' ' + eos_token }}"
    "{% else %}{{ bos_token + '[INST] ' + m.content.strip() + ' [/INST]' }}{% endif %}{% endfor %}"
)
# The three bands of Llama 3's scaling all fall within a head of 12.
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e3, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
OWN_CONFIG = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "rms_norm_eps": 1e-5},
    "qwen2": {"rope_theta": 1e6, "tie_word_embeddings": True},
    "qwen3": {"rope_theta": 1e6, "head_dim": 16},
}


def write(folder, model_type, seed=0, more_tokens=(), **changes):
    """Returns the model of `transformers` that has the folder's weights. `changes` are to its config."""
    is_llama = model_type == "llama"
    tokenizer = _byte_level(LLAMA3_TOKENS if is_llama else QWEN_TOKENS, thinks=model_type == "qwen3")
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in more_tokens])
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


def write_sentencepiece(folder, form, **config):
    """Gives a Llama a tokenizer like Llama 2's. `form` is "prepend", as in older files, or a Metaspace's scheme."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(_texts(), trainers.BpeTrainer(vocab_size=380, show_progress=False))
    learnt, controls = json.loads(learner.to_str())["model"], ["<unk>", "<s>", "</s>"]
    pieces = [*controls, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocab, merges = {piece: token for token, piece in enumerate(pieces)}, list(map(tuple, learnt["merges"]))

    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if form == "prepend":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=form, split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(controls)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": ZEPHYR}
    _save(folder, tokenizer, named | {"tokenizer_class": "PreTrainedTokenizerFast"} | config)


def write_denoiser(folder, base_folder, /, seed=0, **stated):
    """A converted folder whose LoRA is random. `stated` goes into its diffusion_config.json."""
    write_lora(folder, base_folder, seed)
    mask_id = Tokenizer.from_file(str(base_folder / "tokenizer.json")).token_to_id(UNUSED[0])
    usual = {"format": 1, "base": str(base_folder), "mask_id": mask_id}
    (folder / "diffusion_config.json").write_text(json.dumps(usual | stated))
    return folder


def write_lora(folder, base_folder, seed=0):
    """Returns the model of `peft` that has it."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, lora_alpha=4, init_lora_weights=False, target_modules="all-linear")
    tuned = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base_folder), config)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned.eval().requires_grad_(False)
