"""Questions about runs and about the sidecar, and changes to the history of a run."""
