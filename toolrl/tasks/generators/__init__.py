"""Tasks that are made on the spot."""
