"""What `nemo-ext profile` measures: a user's own recipe, stock and accelerated."""
