"""Logged conversations: `envelopes` finds the messages, `messages` gives them one form, and `tasks` makes tasks."""
