"""From scored episodes to a gradient. The modules that need no torch don't import it, so `--script` stays quick."""
