"""The kinds of model, each with its ways to generate, read and score."""
