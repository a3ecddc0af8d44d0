"""EasyMagpieTTS: a faster training step and generation, offloading of frozen models, and multi-turn training."""
