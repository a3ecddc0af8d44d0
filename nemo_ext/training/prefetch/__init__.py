"""Loading and copying batches in the background. Only `callback` needs NeMo and Lightning."""
