"""Measurements. Run each from the repository root with `python -m`."""
