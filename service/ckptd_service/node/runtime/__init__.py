"""What the parts of a node run on: thread pools, supervised tasks, pauses and calls to other nodes."""
