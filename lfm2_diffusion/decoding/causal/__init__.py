"""Decoding for a model that writes from the left, with or without a denoiser."""
