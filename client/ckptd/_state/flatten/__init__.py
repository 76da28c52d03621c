"""Turns a live state into a tree and a list of tensors."""
