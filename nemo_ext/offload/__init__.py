"""Where a frozen model's weights are, and when they move. Plain torch."""

from nemo_ext.offload.manager import OffloadedModule, OffloadStats, format_bytes

__all__ = ["OffloadStats", "OffloadedModule", "format_bytes"]
