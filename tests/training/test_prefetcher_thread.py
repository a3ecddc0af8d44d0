"""The background thread: how long it is waited for, and what it takes from the rest of the process."""

import signal
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from nemo_ext import Prefetcher
from nemo_ext.ops.devices import side_stream
from tests.support.processes import python
from tests.training.test_prefetcher import COPYING, Counter, Items, prefetch_threads, wait_until

pytestmark = pytest.mark.timeout(120)


class Stalling(Counter):
    """The third batch comes only once `go_on` is set."""

    def __init__(self, persistent_workers=False):
        super().__init__(9)
        self.persistent_workers = persistent_workers
        self.stalled, self.go_on = threading.Event(), threading.Event()

    def __next__(self):
        if self.state["read"] == 2:
            self.stalled.set()
            self.go_on.wait(60)
        return super().__next__()


@pytest.mark.parametrize("persistent", [False, True])
def test_ctrl_c_does_not_wait_for_a_stalled_batch(persistent):
    loader = Stalling(persistent)

    def interrupt():
        loader.stalled.wait()
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            list(Prefetcher(loader, "cpu"))
        assert loader.state["read"] == 2
    finally:
        signal.signal(signal.SIGINT, previous)
        loader.go_on.set()
    wait_until(lambda: not prefetch_threads())


def test_break_does_not_wait_for_a_stalled_batch_but_the_next_pass_over_that_loader_does():
    loader = Stalling()
    for _ in Prefetcher(loader, "cpu"):
        loader.stalled.wait()
        break
    assert loader.state["read"] == 2
    threading.Timer(0.1, loader.go_on.set).start()
    iter(Prefetcher(loader, "cpu"))
    assert not prefetch_threads()


@pytest.mark.slow
def test_a_stalled_worker_does_not_keep_the_process_from_exiting():
    script = """
import time
from torch.utils.data import DataLoader
from nemo_ext import Prefetcher

def stall(batch):
    time.sleep(600 * (batch[0] == 1))

batches = iter(Prefetcher(DataLoader(range(9), num_workers=1, collate_fn=stall), "cpu"))
next(batches)
time.sleep(0.2)
"""
    python("-c", script, timeout=100)


@pytest.mark.parametrize("device", COPYING)
def test_the_copy_takes_one_thread_and_training_keeps_its_own(device, set_threads):
    class Counting(Counter):
        def __next__(self):
            super().__next__()
            return torch.get_num_threads()

    set_threads(2)
    assert list(Prefetcher(Counting(3), device)) == [2, 1, 1]  # The first batch is taken by the caller.
    assert torch.get_num_threads() == 2


def test_our_streams_come_from_a_pool_that_nemo_does_not_draw_from():
    import nemo

    with mock.patch("torch.cuda.Stream") as stream:
        side_stream.__wrapped__(torch.device("cuda", 0), "batches")
    assert stream.call_args.kwargs["priority"] < 0
    sources = [
        path for part in ("collections/asr", "core", "utils") for path in Path(nemo.__path__[0], part).rglob("*.py")
    ]
    draws = [line for path in sources for line in path.read_bytes().splitlines() if b"cuda.Stream(" in line]
    assert draws and not [line for line in draws if b"priority" in line]


@pytest.mark.cuda
def test_no_stream_that_torch_deals_by_default_is_ours():
    ours = {side_stream(torch.device("cuda", 0), purpose).cuda_stream for purpose in ("batches", "weights")}
    assert len(ours) == 2 and not ours & {torch.cuda.Stream(0).cuda_stream for _ in range(100)}


@pytest.mark.cuda
def test_batches_are_right_while_graphs_are_captured_as_nemos_decoders_do():
    loader = DataLoader(Items(80, lambda index: torch.full((2**18,), float(index))), num_workers=2)
    counter = torch.zeros((), device="cuda")
    for index, batch in enumerate(Prefetcher(loader, "cuda")):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            counter += 1
        graph.replay()
        assert (batch == index).all()
    assert counter == 80
