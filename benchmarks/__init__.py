"""Speed and memory measurements. Run them with scripts/bench."""
