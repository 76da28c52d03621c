"""Writing through: a shard that the buffer could never hold goes to the store by way of a window."""
