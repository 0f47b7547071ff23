"""All that turns a checkpoint into int8: calibration, smoothing, fidelity and the warm cache."""
