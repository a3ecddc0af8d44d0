"""Faster, lighter NeMo speech training, checked against stock."""

import argparse
import importlib
import io
import os
import pkgutil
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from nemo_ext import cli
from nemo_ext.callbacks import from_environment
from nemo_ext.callbacks.switch import choices
from nemo_ext.errors import InputError
from nemo_ext.formats.files import NO_ROOM
from nemo_ext.plumbing.quiet_nemo import show_only_our_warnings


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
    for variable in (choices.VARIABLE, from_environment.VARIABLE):
        os.environ.pop(variable, None)  # or a run that is meant to be stock's would not be
    try:
        with _unwinding_on_signals(), warnings.catch_warnings():
            show_only_our_warnings()
            status = args.run(args) or 0
            sys.stdout.flush()  # or a full disk would show only as Python exits
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _drop_unwritten_output()
        return 128 + signal.SIGPIPE
    except (InputError, OSError, MemoryError) as error:
        _drop_unwritten_output()
        print(f"nemo-ext: error: {_describe(error)}", file=sys.stderr)
        return 2


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """A scheduler's SIGTERM, or a closed terminal, would otherwise end the process with its temporary files left."""
    caught = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    for each in caught:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in caught:
            signal.signal(each, signal.SIG_DFL)


def _drop_unwritten_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory; use a smaller input, or free some."
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    if error.errno in NO_ROOM:
        place = error.filename or "the output or a temporary file"
        return f"cannot write {place}: {error.strerror}; free some space, or point TMPDIR elsewhere."
    return f"{error.filename}: {error.strerror}; check that path." if error.filename else f"{error.strerror}."
