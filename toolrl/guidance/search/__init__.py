"""Search: edits the calls of failed episodes and runs them, with no model."""
