"""The ckptd sidecar and command line. Its modules are not a public interface."""
