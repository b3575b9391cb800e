"""Tokens in, tokens and log-probabilities out. Only `base` and `scripted` can be imported without torch."""
