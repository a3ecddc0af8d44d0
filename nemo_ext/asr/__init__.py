"""Subclasses of NeMo's ASR modules."""
