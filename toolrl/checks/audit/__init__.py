"""Looks for reward hacks and leaks before training."""
