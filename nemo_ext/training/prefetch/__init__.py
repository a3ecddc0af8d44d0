"""Loading and copying batches in the background. All but `callback` is plain torch."""
