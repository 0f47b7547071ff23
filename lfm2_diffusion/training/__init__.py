"""`convert`: a LoRA that teaches a causal chat model to denoise, or an encoder to chat."""
