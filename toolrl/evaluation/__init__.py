"""What a model does on held-out tasks, and how sure that is."""
