"""One attempt on this node: its state, its role, and the work that makes its checkpoints durable."""
