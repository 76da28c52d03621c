"""A shard's way into the buffer: reserve, fill, seal."""
