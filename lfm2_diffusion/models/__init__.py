"""Checkpoint files, the architectures and what each model can do."""
