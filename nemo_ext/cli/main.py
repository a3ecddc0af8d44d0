"""Faster, lighter NeMo speech training that learns the same thing."""

import argparse
import importlib
import io
import pkgutil
import sys
from collections.abc import Sequence
from types import ModuleType

from nemo_ext import cli
from nemo_ext.errors import InputError


def commands(package: ModuleType) -> dict[str, ModuleType]:
    """A command is a public module with `add_arguments` and `run`; a package with a `DEFAULT` is a group of them."""
    names = [found.name for found in pkgutil.iter_modules(package.__path__)]
    return {
        name.replace("_", "-"): importlib.import_module(f"{package.__name__}.{name}")
        for name in names
        if name != "main" and not name.startswith("_")
    }


def add_commands(parser: argparse.ArgumentParser, package: ModuleType) -> None:
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in commands(package).items():
        description = module.__doc__ or ""
        subparser = subparsers.add_parser(
            name,
            help=description.partition("\n")[0].replace("%", "%%"),
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if hasattr(module, "DEFAULT"):
            subparser.epilog = f"Without a COMMAND, runs `{module.DEFAULT}` with the options given."
            add_commands(subparser, module)
        else:
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)


def with_default_subcommand(argv: list[str]) -> list[str]:
    default = getattr(commands(cli).get(argv[0]), "DEFAULT", None) if argv else None
    names_none = len(argv) < 2 or (argv[1].startswith("-") and argv[1] not in ("-h", "--help"))
    return [argv[0], default, *argv[1:]] if default and names_none else argv


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Transcripts and file names come in any script, whatever the terminal's locale.
            stream.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="nemo-ext", description=__doc__)
    add_commands(parser, cli)
    args, extra = parser.parse_known_args(with_default_subcommand(list(sys.argv[1:] if argv is None else argv)))
    if extra and hasattr(args, "overrides") and not any(word.startswith("-") for word in extra):
        args.overrides += extra  # argparse stops collecting positionals at the first option
    elif extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    try:
        return args.run(args) or 0
    except (InputError, OSError) as error:
        print(f"nemo-ext: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
