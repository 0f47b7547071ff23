"""How the fused operations run: float, int8 and CUDA."""
