"""Timing, memory, counts and reports, for the benchmarks and `profile`."""
