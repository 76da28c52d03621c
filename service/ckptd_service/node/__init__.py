"""The state of a running sidecar. One event loop owns all of it."""
