import copy
import dataclasses
import gc
import itertools
import os
import pickle
import signal
import threading
import time
import traceback
import tracemalloc
from collections import OrderedDict, UserDict, defaultdict
from typing import NamedTuple

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from nemo_ext import Prefetcher
from nemo_ext.errors import InputError
from tests.support.processes import python

pytestmark = pytest.mark.timeout(120)

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
# A copy to the meta device takes the path of a real copy on a machine without a GPU.
COPYING = ["meta", CUDA]


class Pair(NamedTuple):
    audio: torch.Tensor
    text: str


@dataclasses.dataclass(frozen=True)
class Prompted:
    audio: torch.Tensor
    cuts: object = None
    lengths: torch.Tensor = dataclasses.field(init=False, default=None)


class Items(Dataset):
    def __init__(self, count, make=torch.tensor):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


class Counter:
    """A stateful loader that says it has workers, so that the background thread reads it."""

    num_workers = 1

    def __init__(self, count):
        self.count, self.state, self.threads = count, {"read": 0}, []

    def __iter__(self):
        self.threads.append(threading.current_thread())
        return self

    def __next__(self):
        if self.state["read"] == self.count:
            raise StopIteration
        self.threads.append(threading.current_thread())
        self.state["read"] += 1
        return torch.tensor(self.state["read"])

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("nemo_ext-prefetch")]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def fail_at_three(index):
    if index == 3:
        raise ValueError("unreadable audio")
    return torch.tensor(index)


def die_at_three(index):
    if index == 3:
        time.sleep(1)  # A death in the middle of an earlier hand-over would be a connection error, as in stock torch.
        os.kill(os.getpid(), signal.SIGKILL)
    return index


def noise(_):
    return torch.rand(())


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("count", [0, 1, 11])
def test_order_content_and_length_are_unchanged(device, workers, count):
    loader = DataLoader(Items(count), batch_size=2, num_workers=workers)
    prefetcher = Prefetcher(loader, device)
    for _ in range(2):
        batches = list(prefetcher)
        assert [batch.tolist() for batch in batches] == [batch.tolist() for batch in loader]
        assert all(batch.device.type == device for batch in batches)
    assert len(prefetcher) == len(loader)


@pytest.mark.parametrize("device", COPYING)
def test_containers_keep_their_type_and_only_tensors_move(device):
    audio, cuts = torch.ones(1, 3).expand(2, 3), object()
    prompted = Prompted(audio, cuts)
    object.__setattr__(prompted, "lengths", audio)
    mappings = [{"a": audio}, OrderedDict(a=audio), defaultdict(list, a=audio), UserDict(a=audio)]
    batch = (Pair(audio, "text"), prompted, mappings, None, ["x", 3], pack_sequence([audio]))
    ((pair, moved, moved_mappings, nothing, plain, packed),) = Prefetcher([batch], device)
    assert type(pair) is Pair and pair.text == "text" and moved.cuts is cuts and nothing is None and plain == ["x", 3]
    assert list(map(type, moved_mappings)) == list(map(type, mappings))
    tensors = [pair.audio, moved.audio, moved.lengths, packed.data, *(each["a"] for each in moved_mappings)]
    assert {tensor.device.type for tensor in tensors} == {device}
    assert packed.batch_sizes.is_cpu and prompted.audio is audio and all(each["a"] is audio for each in mappings)


def test_a_batch_of_none_is_a_batch():
    assert list(Prefetcher([None, None], "meta")) == [None, None]


def test_the_loaders_attributes_can_be_read_and_written():
    loader = DataLoader(Items(12), sampler=DistributedSampler(Items(12), num_replicas=2, rank=1), num_workers=1)
    prefetcher = Prefetcher(loader, "cpu")
    first = list(prefetcher)
    prefetcher.sampler.set_epoch(1)
    assert first != list(prefetcher) == list(loader) and len(first) == 6
    prefetcher.worker_init_fn = abs
    assert loader.worker_init_fn is abs
    assert not hasattr(prefetcher, "state_dict")


def test_a_loader_without_a_length_has_none():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(3))

    prefetcher = Prefetcher(DataLoader(Stream(), num_workers=1), "cpu")
    assert list(prefetcher) == [0, 1, 2]
    with pytest.raises(TypeError):
        len(prefetcher)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_used_prefetcher_can_be_copied(duplicate):
    prefetcher = Prefetcher(DataLoader(Items(3)), "cpu")
    assert list(prefetcher) == list(duplicate(prefetcher))


@pytest.mark.parametrize("depth", [1, 3])
def test_read_ahead_reaches_depth_and_no_further_and_the_state_is_what_was_consumed(depth):
    loader = Counter(10)
    prefetcher = Prefetcher(loader, "cpu", depth)
    for consumed in prefetcher:
        wait_until(lambda consumed=consumed: loader.state["read"] >= min(10, consumed + depth))
        time.sleep(0.005)
        assert loader.state["read"] == min(10, consumed + depth)
        assert prefetcher.state_dict() == {"read": consumed}


def test_a_saved_state_resumes_after_the_last_batch_consumed():
    first, second = Prefetcher(Counter(6), "cpu"), Prefetcher(Counter(6), "cpu")
    seen = list(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert seen + list(second) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("workers", [0, 1])
def test_only_a_loader_with_workers_is_read_in_the_background(workers):
    loader = Counter(5)
    loader.num_workers = workers
    list(Prefetcher(loader, "meta"))
    creator, *_, last_reader = loader.threads
    assert creator is threading.current_thread()
    assert (last_reader is creator) == (workers == 0)


def draws(wrap, steps=None, **options):
    """Random numbers of a seeded run, from the dataset and from the step."""
    torch.manual_seed(0)
    loader = wrap(DataLoader(Items(12, noise), shuffle=True, **options))
    return [(batch.item(), torch.rand(()).item()) for _ in range(3) for batch in itertools.islice(loader, steps)]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_a_seeded_run_equals_one_without_prefetch(options):
    assert draws(lambda loader: Prefetcher(loader, "cpu"), **options) == draws(lambda loader: loader, **options)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_seeded_run_that_breaks_early_repeats(device, options):
    first, *others = (draws(lambda loader: Prefetcher(loader, device, 4), 2, **options) for _ in range(3))
    assert others == [first, first]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_arrives_in_its_turn_with_its_traceback(workers):
    seen = 0
    with pytest.raises(ValueError, match="unreadable audio") as caught:
        for _ in Prefetcher(DataLoader(Items(9, fail_at_three), num_workers=workers), "meta"):
            seen += 1
    assert seen == 3
    assert "fail_at_three" in "".join(traceback.format_exception(caught.value))
    assert not prefetch_threads()


@pytest.mark.slow
def test_a_killed_worker_is_an_error():
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(Prefetcher(DataLoader(Items(9, die_at_three), num_workers=1), "cpu"))
    # If torch's signal handler raises first, the thread ends only at the loader's next poll of its workers.
    wait_until(lambda: not prefetch_threads())


def test_break_ends_the_thread_and_the_workers_without_the_garbage_collector():
    gc.disable()
    try:
        for worker in Prefetcher(DataLoader(Items(99, lambda _: os.getpid()), num_workers=1), "cpu"):  # noqa: B007
            assert prefetch_threads()
            break
        assert not prefetch_threads()
        with pytest.raises(ProcessLookupError):
            os.kill(int(worker), 0)
    finally:
        gc.enable()


def test_ctrl_c_while_waiting_for_a_batch_ends_the_thread():
    class Interrupting(Counter):
        def __next__(self):
            if self.state["read"] == 2:
                time.sleep(0.2)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.2)
            return super().__next__()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(Prefetcher(Interrupting(9), "cpu"))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not prefetch_threads()


def test_a_new_pass_ends_the_old_one_loudly():
    prefetcher = Prefetcher(DataLoader(Items(9), num_workers=1, persistent_workers=True), "cpu")
    old = iter(prefetcher)
    next(old)
    assert list(prefetcher) == list(range(9))
    with pytest.raises(RuntimeError, match="newer one"):
        next(old)


def growth_over_a_thousand_epochs(device):
    items = Items(3, bytes if device == "cpu" else torch.ones)  # Bytes are traced, and quicker to hand over.
    prefetcher = Prefetcher(DataLoader(items, batch_size=None, num_workers=1, persistent_workers=True), device)

    def memory_after(epochs):
        for epoch in range(epochs):
            assert len(list(itertools.islice(prefetcher, 1 if epoch % 2 else None))) in (1, 3)
        gc.collect()
        return tracemalloc.get_traced_memory()[0] + (torch.cuda.memory_reserved() if device == "cuda" else 0)

    tracemalloc.start()
    before = memory_after(50)
    growth = memory_after(1000) - before
    assert not prefetch_threads()
    return growth


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_thousand_epochs_leave_no_thread_or_memory(device):
    # In a new process. Here, a table that earlier tests have filled, such as that of `weakref.finalize`, is rebuilt
    # now and then, and tracemalloc would count the new one and not see the old one freed.
    measure = f"import {__name__} as tests; print(tests.growth_over_a_thousand_epochs({device!r}))"
    assert int(python("-c", measure).stdout) < 100_000


@pytest.mark.cuda
def test_a_batch_is_not_overwritten_while_a_slow_stream_still_reads_it():
    loader = DataLoader(Items(40, lambda index: torch.full((2**20,), float(index))), num_workers=2)
    sums = []
    for batch in Prefetcher(loader, "cuda"):
        torch.cuda._sleep(20_000_000)  # The host runs ahead, and frees the batch before this stream reaches it.
        sums.append(batch.double().mean())
    assert torch.stack(sums).tolist() == list(range(40))


@pytest.mark.parametrize("depth", [0, -1, 2.0])
def test_a_bad_depth_is_named(depth):
    with pytest.raises(InputError, match="depth="):
        Prefetcher([], "cpu", depth)


@dataclasses.dataclass
class KeepsItsLengths:
    audio: torch.Tensor
    lengths: torch.Tensor
    moves: int = 0

    def to(self, device):
        return KeepsItsLengths(self.audio.to(device), self.lengths, self.moves + 1)


@pytest.mark.parametrize("device", COPYING)
def test_a_batch_with_a_to_of_its_own_is_moved_by_that_once(device):
    ((batch, other),) = Prefetcher([(KeepsItsLengths(torch.ones(2), torch.ones(2)), torch.ones(2))], device)
    assert [each.device.type for each in (batch.audio, other, batch.lengths)] == [device, device, "cpu"]
    assert batch.moves == 1
