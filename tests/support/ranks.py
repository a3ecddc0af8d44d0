"""Running a function on several real ranks, over loopback."""

import functools
import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from concurrent.futures import Future
from multiprocessing.connection import wait
from pathlib import Path

import torch

from tests.support.untimed import timing_only_by_name

# Ranks are forked from one server process, which pays for the imports once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["nemo.collections.asr", "nemo.collections.tts.models"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ranks(world_size, function, *args, timeout=200):
    """What `function(world_size, *args)` returns on each rank. A Trainer built in it joins the others."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder) / str(rank) for rank in range(world_size)]
        processes = [
            _CONTEXT.Process(target=_run, args=(rank, world_size, port, output, function, args))
            for rank, output in enumerate(outputs)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        try:
            while running := [process.sentinel for process in processes if process.is_alive()]:
                if any(process.exitcode for process in processes):
                    break
                assert wait(running, deadline - time.monotonic()), f"the ranks hung for {timeout} s"
        finally:
            for process in processes:
                process.kill()
                process.join()
        errors = [error.read_text() for error in Path(folder).glob("*.error")]
        assert all(process.exitcode == 0 for process in processes), "\n".join(errors)
        return [pickle.loads(output.read_bytes()) for output in outputs]


def launched_once(function, *args):
    """`on_ranks` as a function of the world size, for many tests to share. A failure is shared too."""

    @functools.cache
    def launch(world_size):
        outcome = Future()
        try:
            outcome.set_result(on_ranks(world_size, function, *args, timeout=300))
        except AssertionError as error:
            outcome.set_exception(error)
        return outcome

    return lambda world_size: launch(world_size).result()


def _run(rank, world_size, port, output, function, args):
    os.chdir(output.parent)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(LOCAL_RANK=str(rank), NODE_RANK="0", WORLD_SIZE=str(world_size))
    multiprocessing.set_start_method("fork", force=True)  # For DataLoader workers, as in a script.
    torch.set_num_threads(1)
    try:
        with timing_only_by_name():
            output.write_bytes(pickle.dumps(function(world_size, *args)))
    except BaseException:
        output.with_suffix(".error").write_text(f"rank {rank}: {traceback.format_exc()}")
        raise
