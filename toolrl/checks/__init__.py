"""What can be found out about a recipe without weights."""
