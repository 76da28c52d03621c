"""The parts of `ckptd.lightning`."""
