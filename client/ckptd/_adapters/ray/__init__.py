"""Ray Train and Tune."""
