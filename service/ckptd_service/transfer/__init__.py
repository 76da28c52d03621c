"""The transfer engine: it moves a shard's bytes between the buffer and the store, or another node."""
