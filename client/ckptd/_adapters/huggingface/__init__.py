"""The parts of `ckptd.huggingface`."""
