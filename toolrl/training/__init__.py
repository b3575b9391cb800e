"""The training loop, and each thing that it calls."""
