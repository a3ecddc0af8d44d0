"""Batch plans, evaluation shards and prefetch, in plain torch."""
