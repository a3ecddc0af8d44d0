"""Measure speed and memory against stock NeMo."""

DEFAULT = "kernels"
