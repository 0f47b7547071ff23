"""What an answer must look like: grammars, labels and gaps."""
