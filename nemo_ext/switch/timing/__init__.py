"""Timing each swapped module against stock's on the job's own batches, and restoring stock's where it is faster."""
