"""What saving and restoring both need to know about modules, optimizers, generators and tensor subclasses."""
