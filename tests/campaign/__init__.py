"""The crash campaign: `make campaign`. docs/reliability.md says what it does."""
