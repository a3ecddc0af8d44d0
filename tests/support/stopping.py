"""Stopping a command at a chosen point of its writing, in a forked copy of this process."""

import contextlib
import io
import itertools
import os
import resource
import signal
import sys
from unittest import mock

import torch

from nemo_ext.cli.main import main

SIGNALS = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP)


def run_with_forks(args, owner, name, forks):
    """Run a command, and fork it wherever it calls `owner.name`, so that the work before that is done only once.

    `forks(*arguments)` is a generator. It yields what a fork is to do first, and is sent that fork's exit status.
    """
    parent, original, status = os.getpid(), getattr(owner, name), 1

    def forking(*arguments, **options):
        plan, outcome = forks(*arguments), None
        with contextlib.suppress(StopIteration):
            while os.getpid() == parent:
                prepare = plan.send(outcome)
                if child := os.fork():
                    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
                    outcome = 128 - code if code < 0 else code
                else:
                    torch.set_num_threads(1)
                    prepare()
        return original(*arguments, **options)

    try:
        with mock.patch.object(owner, name, forking):
            status = main(list(map(str, args)))
    finally:
        if os.getpid() != parent:
            os._exit(status)
    return status


def signal_at(call, number):
    """Send the signal at that call of any function from now."""
    calls = itertools.count(1)

    def count(frame, event, _):
        if event in ("call", "c_call") and next(calls) == call:
            sys.setprofile(None)
            os.kill(os.getpid(), number)

    return lambda: sys.setprofile(count)


def disk_full_at(size):
    """No file can grow past `size`, and the kernel fails the write as it does on a full disk."""

    def fill():
        sys.stdout = sys.stderr = io.StringIO()  # pytest captures into files, which the limit would stop too
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return fill
