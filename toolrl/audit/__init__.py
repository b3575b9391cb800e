"""Looks for reward hacks and leaks before training, for where episodes fail, and for trouble during a run."""
