"""One test body for a real second device: CUDA where there is one, else the simulated device in a subprocess."""

import functools
import gc
import importlib
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager

import pytest
import torch

TIMEOUT = 600
DEVICES = [
    pytest.param(
        "sim",
        marks=[
            pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is the second device"),
            pytest.mark.xdist_group("simulated_device"),
        ],
    ),
    pytest.param("cuda", marks=pytest.mark.cuda),
]


def open_device(kind, index=0):
    if kind == "cuda":
        return torch.device("cuda", index)
    from tests.support import simulated_device

    return simulated_device.install()


def on_second_device(test):
    """Run `test` with a torch `device` that is not the CPU. Its other arguments must pickle."""

    @functools.wraps(test)
    def run(device, **arguments):
        if device == "cuda":
            test(device=open_device(device), **arguments)
            return
        try:
            failure = _worker().submit(_run_simulated, test.__module__, test.__name__, arguments).result(TIMEOUT)
        except (BrokenProcessPool, TimeoutError):
            for process in list(_worker()._processes.values()):
                process.kill()
            _worker.cache_clear()
            raise
        if failure:
            pytest.fail(failure, pytrace=False)

    return pytest.mark.parametrize("device", DEVICES)(run)


@functools.cache
def _worker():
    # One process serves every test, because importing NeMo takes longer than most of them.
    return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))


@functools.cache
def _imported(name):
    module = importlib.import_module(name)
    gc.collect()
    gc.freeze()  # Otherwise every collection spends a second on NeMo's modules.
    return module


def _run_simulated(module, name, arguments):
    torch.set_num_threads(1)
    try:
        test = getattr(_imported(module), name).__wrapped__
        test(device=open_device("sim"), **arguments)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None


def live_bytes(device):
    gc.collect()
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    from tests.support import simulated_device

    return simulated_device.memory.live


@contextmanager
def room_for(device, size):
    """Let only `size` more bytes be allocated on `device`."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(device) + size) / total, device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, device)
        return
    from tests.support import simulated_device

    simulated_device.memory.limit = live_bytes(device) + size
    try:
        yield
    finally:
        simulated_device.memory.limit = float("inf")
