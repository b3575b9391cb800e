"""`toolrl tasks`: tasks that a model writes from the tools alone, or labels from a list of requests."""
