"""Tasks, tools and rewards put together. Everything here speaks in messages, never tokens."""
