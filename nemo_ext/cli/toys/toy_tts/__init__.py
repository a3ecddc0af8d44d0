"""Tiny real models and a toy dialogue task, for the demo, the benchmark and the tests. Nothing is downloaded."""
