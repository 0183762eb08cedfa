"""The typed schema of a run, and its loading from recipes and overrides."""
