"""What a caller asks for, and its plan: one file for each task."""
