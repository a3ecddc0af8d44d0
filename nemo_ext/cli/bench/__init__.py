"""Measure speed and memory against stock NeMo."""

COMMANDS = ("batching", "emtts", "encoder", "job", "kernels", "offload", "prefetch", "step", "transducer")
DEFAULT = "kernels"
