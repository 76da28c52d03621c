"""Finding a checkpoint's shards, and reading them from the nearest copy."""
