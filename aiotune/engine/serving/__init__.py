"""`Engine.best` and `Engine.tuned`: serving a config at once, and tuning in the background."""
