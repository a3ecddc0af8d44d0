"""EasyMagpieTTS's training step and generation, with stock's results and less waste."""

from nemo_ext.tts.lean.steps import LeanEasyMagpieTTSModel, lean_steps, why_not_lean

__all__ = ["LeanEasyMagpieTTSModel", "lean_steps", "why_not_lean"]
