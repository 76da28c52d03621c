"""`make gpu-check`: tries ckptd on this node's GPUs."""
