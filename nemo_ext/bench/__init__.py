"""Measurements: each is a ratio to a peer in the same run."""
