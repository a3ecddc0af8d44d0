"""The `nemo-ext` commands. Each is a package, which imports its work only in `run`, so `--help` is quick."""

COMMANDS = ("bench", "cache_codes", "convert", "demo", "doctor", "preview", "profile", "stats")
