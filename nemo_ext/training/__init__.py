"""Callbacks for loaders and evaluation, and what they need to know of Lightning and of each model family."""
