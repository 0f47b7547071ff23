"""What a first start works out: int8 weights, the fidelity of int8 and of an approximate cache, and the warm cache."""
