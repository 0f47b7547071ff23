"""Requests, frames, the reveal rule and the decoders. No Flask, no kernels."""
