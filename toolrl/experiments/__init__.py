"""Commands that make or compare several runs."""
