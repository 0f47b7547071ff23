"""Structured outputs: from a schema, a regex or a grammar to the tokens that may come next."""
