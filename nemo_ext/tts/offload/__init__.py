"""Keeping frozen models off the GPU until they are needed. `manager` is plain torch, and imports no NeMo."""

from nemo_ext.tts.offload.manager import OffloadedModule, OffloadStats

__all__ = ["OffloadStats", "OffloadedModule"]
