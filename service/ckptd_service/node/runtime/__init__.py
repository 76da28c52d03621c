"""What the parts of a node run on: thread pools, supervised tasks and pauses."""
