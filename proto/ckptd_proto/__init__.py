"""What the client and the sidecar agree on: the gRPC calls, names, addresses and their wording."""

# Raise it with each release that changes a call between client and sidecar, or between sidecars.
PROTOCOL = 2
