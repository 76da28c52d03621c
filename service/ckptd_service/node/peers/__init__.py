"""Calls between the sidecars of a job."""
