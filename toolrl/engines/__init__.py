"""Tokens in, tokens and log-probabilities out. Only `base` can be imported without torch."""
