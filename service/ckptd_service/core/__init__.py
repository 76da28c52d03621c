"""Records and decisions as plain data and pure functions. Nothing here does I/O."""
