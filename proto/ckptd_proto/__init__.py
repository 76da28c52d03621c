"""What the client and the sidecar agree on: the gRPC calls, names, addresses and their wording."""
