"""Moves checkpoints to and from the files of other tools, for `ckptd export` and `ckptd import`."""
