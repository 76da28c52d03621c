"""Turns a state into a tree and a list of tensors, and back. docs/format.md specifies the tree."""
