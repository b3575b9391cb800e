"""From YAML to strict, typed settings, with errors that say where."""
