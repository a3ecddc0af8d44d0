"""Train a small real model from start to finish, with no download."""

COMMANDS = ("asr", "tts")
DEFAULT = "asr"
