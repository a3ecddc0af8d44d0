"""Batch plans, dummy samples, prefetch and manifests, in plain torch."""
