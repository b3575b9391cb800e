"""Exploration: further episodes, with help, on the tasks that the model failed by itself."""
