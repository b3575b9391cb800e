"""The run folder, and the events that a run reports."""
