"""Instructions, tokenizers and token sequences."""
