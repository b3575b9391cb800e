"""A model's weights and its forward pass. Only `source` and `prefix_tree` can be imported without torch."""
