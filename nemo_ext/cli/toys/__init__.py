"""Synthetic speech, tiny real models and a toy dialogue task, for the demos, benchmarks and tests. No downloads."""
