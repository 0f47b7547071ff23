"""How fast the server is, and how near to the hardware's floor."""
