"""What a caller may ask, and the checks on it."""
