"""The parts of `LengthBucketing`."""
