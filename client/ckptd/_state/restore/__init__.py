"""Plans how a saved tree goes back into a live state, or into new values."""
