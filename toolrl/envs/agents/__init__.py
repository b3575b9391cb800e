"""Agents that already exist: they drive the episode, and toolrl answers their requests."""
