"""The ckptd sidecar and command line. Its modules are not a public interface."""

import os

# gRPC writes its notes straight to standard error, which would break a JSON log.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
