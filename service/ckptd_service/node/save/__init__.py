"""A shard's way into the buffer (reserve, fill, seal), and the news that its rank gets back."""
