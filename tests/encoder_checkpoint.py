"""A small ModernBERT of random weights, written by `transformers`. Its window is short, so that tests cross it."""

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import ModernBertConfig, ModernBertForMaskedLM, PreTrainedTokenizerFast

from lfm2_diffusion.quantization.samples import read_chats

WORDS, WINDOW = 700, 10
CONTROLS = {f"{name.lower()}_token": f"[{name}]" for name in ("UNK", "CLS", "SEP", "PAD", "MASK")}


def small_modernbert(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer, alphabet = pre_tokenizers.ByteLevel(False), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=WORDS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([chat.answer for chat in read_chats().held_out], trainer)
    tokenizer.add_special_tokens([*CONTROLS.values()])
    _, start, end, pad, _ = map(tokenizer.token_to_id, CONTROLS.values())
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", None, [("[CLS]", start), ("[SEP]", end)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **CONTROLS).save_pretrained(folder)

    sizes = {"hidden_size": 120, "intermediate_size": 150, "num_hidden_layers": 4, "num_attention_heads": 6}
    ids = {"bos_token_id": start, "cls_token_id": start, "eos_token_id": end, "sep_token_id": end, "pad_token_id": pad}
    torch.manual_seed(0)
    model = ModernBertForMaskedLM(ModernBertConfig(vocab_size=WORDS + 12, local_attention=2 * WINDOW, **sizes, **ids))
    with torch.no_grad():
        for weight in model.parameters():  # rows far from centred, and norms and a bias that matter
            weight.normal_(*((0.01, 0.08) if weight.dim() == 2 else (1, 0.2)))
    model.save_pretrained(folder)
    return folder
