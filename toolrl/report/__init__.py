"""One HTML file that shows some runs, and needs nothing else."""
