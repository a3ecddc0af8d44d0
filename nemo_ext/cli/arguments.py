"""Arguments that several commands take."""

import argparse
import os
import re
from pathlib import Path


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def split_words(words: list[str]) -> tuple[list[str], list[str]]:
    """The paths and the overrides among positional arguments. The name of a file that exists is a path."""

    def is_override(word: str) -> bool:
        return bool(re.match(r"(\+*|~)\w[\w.@/\[\]-]*=|~[\w.]+$", word)) and not os.path.exists(word)  # noqa: PTH110

    return [word for word in words if not is_override(word)], [word for word in words if is_override(word)]


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, required=True, help="a recipe in YAML, or a .nemo file")
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides, as for a training script")
