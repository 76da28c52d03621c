"""Finding a checkpoint and reading it, with all ranks or alone."""
