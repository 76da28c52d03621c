"""The parts of `ckptd.torchtitan`."""
