"""The parts of `ckptd.megatron`."""
