"""Decoding for a diffusion model that has no causal mode: how it writes, scores answers and fills gaps."""
