"""Chat templates, slot-by-slot detokenising and stop strings. No tensors."""
