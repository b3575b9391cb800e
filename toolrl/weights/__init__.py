"""What is done with trained weights: export and merge."""
