"""The two halves of `ckptd.dcp`."""
