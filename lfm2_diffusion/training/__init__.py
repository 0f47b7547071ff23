"""`convert`: teaches a causal chat model to denoise, by a LoRA that is trained on its own chats."""
