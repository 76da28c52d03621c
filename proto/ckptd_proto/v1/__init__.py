"""Version 1 of the gRPC protocol. `make proto` writes the generated modules."""
