"""Synthetic speech, tiny models and a toy task, for the demos, the benchmarks and the tests."""
