"""Which programs serve each parameter, and in what order things run."""
