"""The `nemo-ext` commands. Each imports torch and NeMo only inside `run`, so `--help` is quick."""

COMMANDS = ("bench", "cache_codes", "convert", "demo", "doctor", "preview", "profile", "stats")
