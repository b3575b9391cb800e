"""Episodes: the one function that plays them, and what writes their turns."""
