"""The `nemo-ext` commands, one a file. Heavy imports stay inside `run`, so `--help` answers at once."""
