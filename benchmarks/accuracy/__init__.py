"""How good the answers, labels, fields and gaps are, on trained models."""
