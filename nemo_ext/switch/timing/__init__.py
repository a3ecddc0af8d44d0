"""Timing each swapped module against stock's on the job's own batches, and giving up one that does not pay."""
