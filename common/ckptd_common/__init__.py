"""Plain code that both the client and the sidecar use: names, limits, spellings and helpers for processes."""
