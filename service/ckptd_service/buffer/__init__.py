"""The bounded set of slots that holds shards until they are durable."""
