"""Rewriting `.nemo` files for stock's classes or ours, without importing either."""
