"""The one switch: `NEMO_EXT`, and the `Accelerate` callback."""
