"""Speculative decoding: proposers draft, and one pass verifies a tree of drafts."""
