"""Faster, lighter NeMo speech training, checked against stock."""

import argparse
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from nemo_ext import __version__, cli
from nemo_ext.errors import InputError
from nemo_ext.files import NO_ROOM
from nemo_ext.quiet_nemo import show_only_our_warnings
from nemo_ext.switch import choices, from_environment


def commands(package: ModuleType) -> dict[str, ModuleType]:
    """A command has `add_arguments` and `run`. A group of them has `COMMANDS` of its own, and a `DEFAULT`."""
    return {name.replace("_", "-"): importlib.import_module(f"{package.__name__}.{name}") for name in package.COMMANDS}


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
    lacks_subcommand = len(argv) < 2 or (argv[1].startswith("-") and argv[1] not in ("-h", "--help"))
    return [argv[0], default, *argv[1:]] if default and lacks_subcommand else argv


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Transcripts and file names come in any script, whatever the terminal's locale.
            stream.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="nemo-ext", description=__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    add_commands(parser, cli)
    args, extra = parser.parse_known_args(with_default_subcommand(list(sys.argv[1:] if argv is None else argv)))
    if extra and hasattr(args, "overrides") and not any(word.startswith("-") for word in extra):
        args.overrides += extra  # argparse stops collecting positionals at the first option
    elif extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    for variable in (choices.VARIABLE, from_environment.VARIABLE):
        os.environ.pop(variable, None)  # a command's stock baseline must not be accelerated
    received: list[int] = []
    try:
        with _unwinding_on_signals(received), warnings.catch_warnings():
            show_only_our_warnings()
            status = args.run(args) or 0
            sys.stdout.flush()  # or a full disk would show only as Python exits
        return 128 + received[0] if received else status
    except BaseException as error:
        _drop_unwritten_output()
        if received:  # a library may have turned the signal's exit into another error
            return 128 + received[0]
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        if (message := _describe(error)) is None:
            raise
        print(f"nemo-ext: error: {message}", file=sys.stderr)
        return 2


@contextmanager
def _unwinding_on_signals(received: list[int]) -> Iterator[None]:
    """A scheduler's SIGTERM, or a closed terminal, would otherwise end the process with its temporary files left."""

    def unwind(number: int, _: object) -> None:
        received.append(number)
        sys.exit(128 + number)

    handlers = {each: signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)}
    defaults = {each: old for each, old in handlers.items() if old in (signal.SIG_DFL, signal.default_int_handler)}
    try:
        for each in defaults:
            signal.signal(each, unwind)
        yield
    finally:
        for each, old in defaults.items():
            signal.signal(each, old)


def _drop_unwritten_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _describe(error: BaseException) -> str | None:
    """The one-line message for `error`, or None for a bug, which keeps its traceback.

    A lack of memory or disk space anywhere in the chain of causes wins, even if a user's file was blamed for it.
    """
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, MemoryError):
            return "out of memory; use a smaller input, or free some."
        if isinstance(cause, RuntimeError) and "cannot cache function" in str(cause):
            return (
                "librosa has no folder to cache its compiled code in; point NUMBA_CACHE_DIR at one that you may write."
            )
        if isinstance(cause, OSError) and cause.errno in NO_ROOM and not str(error).startswith("cannot write"):
            place = cause.filename or "the output or a temporary file"
            return f"cannot write {place}: {cause.strerror}; free some space, or point TMPDIR elsewhere."
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}; check that path." if error.filename else f"{error.strerror}."
    return str(error) if isinstance(error, InputError | OSError) else None
