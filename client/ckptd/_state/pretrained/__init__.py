"""Records what a model's own `save_pretrained` writes, so that an export can write the same from a checkpoint."""
