"""Reaching a sidecar: the connection, and starting an embedded one."""
