"""A chat with tools. The model chooses one or none, and a plan that was made for that choice then takes over."""
