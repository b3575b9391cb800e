"""Tasks, from files, hub data sets and generators."""
