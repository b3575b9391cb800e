"""Scores what the model says, by its facts and with no judge."""
