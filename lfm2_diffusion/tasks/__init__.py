"""What is asked of a model, and its plan: the planner, and one file or folder for each task."""
