"""A model as others can serve it."""
