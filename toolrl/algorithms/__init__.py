"""The mathematics of learning: advantages and losses."""
