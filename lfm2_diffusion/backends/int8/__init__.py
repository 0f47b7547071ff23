"""Smoothed, rotated int8: quantisation, and the kernels that run it."""
