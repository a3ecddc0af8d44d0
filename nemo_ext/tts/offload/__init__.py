"""Keeping frozen models off the GPU until they are needed. All but `callback` is plain torch."""

from nemo_ext.tts.offload.manager import OffloadedModule, OffloadStats

__all__ = ["OffloadStats", "OffloadedModule"]
