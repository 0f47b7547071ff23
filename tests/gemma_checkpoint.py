"""A small DiffusionGemma of random weights, written by `transformers`. Its answers are noise."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion, DiffusionGemmaGenerationConfig

EOS, MASK, THOUGHT_START, THOUGHT_END, TURN_END = 1, 4, 100, 101, 106
CONTROLS = {
    0: "<pad>",
    EOS: "<eos>",
    2: "<bos>",
    MASK: "<mask>",
    98: "<|think|>",
    THOUGHT_START: "<|channel>",
    THOUGHT_END: "<channel|>",
    105: "<|turn>",
    TURN_END: "<turn|>",
}
TEMPLATE = (
    "{{ bos_token }}{% if enable_thinking %}{{ '<|turn>system\\n<|think|>\\n<turn|>\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|turn>' + message.role.replace('assistant', 'model') + '\\n' + message.content + '<turn|>\\n' }}"
    "{% endfor %}{{ '<|turn>model\\n' }}"
)
WINDOW = 12  # narrower than a prompt and than a block


def small_gemma(folder, vocab_size=1500, block=16, **generation):
    """`generation` goes into generation_config.json."""
    text = {
        "vocab_size": vocab_size,
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": WINDOW,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "num_global_key_value_heads": 1,
        "global_head_dim": 16,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
        "use_bidirectional_attention": "vision",
    }
    vision = {"model_type": "gemma4_vision", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4}
    config = DiffusionGemmaConfig(text_config=text, vision_config=vision, canvas_length=block)
    network = DiffusionGemmaForBlockDiffusion(config)
    rng = torch.Generator().manual_seed(0)
    for name, tensor in network.state_dict().items():
        # Gains and layer scalars start at 1, which would hide faults. Small queries keep rounding from growing.
        spread = (0.5 if "q_norm" in name else 1, 0.2) if tensor.ndim == 1 else (0, tensor.shape[-1] ** -0.5)
        tensor.normal_(*spread, generator=rng)
    network.model.decoder.norm.weight.data *= 5  # so that some slots are sure and others are not
    # At full strength, random self-conditioning triples a rounding error with every pass.
    network.model.decoder.self_conditioning.down_proj.weight.data *= 0.15
    settings = {"eos_token_id": [EOS, TURN_END], "pad_token_id": 0, "max_denoising_steps": 6}
    network.generation_config = DiffusionGemmaGenerationConfig(**settings | generation)
    network.save_pretrained(folder)

    _tokenizer(vocab_size).save(str(folder / "tokenizer.json"))
    spellings = {"bos_token": "<bos>", "eos_token": "<eos>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(spellings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def _tokenizer(size):
    """Gemma's kind: BPE with `▁` for a space, and bytes for what it lacks."""
    controls = [CONTROLS.get(token, f"<unused{token}>") for token in range(TURN_END + 1)]
    merges = [(word[:end], word[end]) for word in ("thought", "▁yes", "▁no") for end in range(1, len(word))]
    pieces = [*controls, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "\n", *map(chr, range(33, 127))]
    pieces += map("".join, merges)
    pieces += [f"▁w{token}" for token in range(len(pieces), size)]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.add_special_tokens(list(CONTROLS.values()))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    return tokenizer
