"""The gRPC and REST faces of a node."""
