"""The layout of smoothed, rotated int8 weights, and the kernels that run them."""
