"""The gRPC protocol between a client and its sidecar."""

# Raise it with each release that changes a call between client and sidecar, or between sidecars.
PROTOCOL = 2
