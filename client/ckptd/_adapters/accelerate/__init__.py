"""The parts of `ckptd.accelerate`."""
