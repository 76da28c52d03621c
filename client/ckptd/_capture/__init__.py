"""Copies a flattened state into the memory that a transport provides."""
