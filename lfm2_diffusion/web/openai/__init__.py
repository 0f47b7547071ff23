"""OpenAI's completions protocols, with vLLM's diffusion reads and Mercury's `diffusing` stream."""
