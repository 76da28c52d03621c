"""The parts of `ckptd.deepspeed`."""
