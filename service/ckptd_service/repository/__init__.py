"""What a run looks like in a store. Synchronous, so that the command line needs no server."""
