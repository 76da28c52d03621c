"""The ranks of a job, and how they agree through torch.distributed's key-value store. No collectives."""
