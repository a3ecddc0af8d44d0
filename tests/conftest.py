import importlib.util
import os
from unittest import mock

import pytest
import torch

from tests.support.interpreter import speed_up_interpreter
from tests.support.targets import TARGETS
from tests.support.untimed import timing_only_by_name

for variable in ("NEMO_EXT", "NEMO_EXT_CALLBACKS"):
    os.environ.pop(variable, None)  # or the oracle would not be stock
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported
if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers fill the cores already, and spinning OpenMP threads would starve each other.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_finish(session):
    if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
        speed_up_interpreter()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True, scope="session")
def _untimed():
    with timing_only_by_name():
        yield


@pytest.fixture(autouse=True, scope="session")
def _allocator_left_alone():
    """A command that warmed it would leave a heap that never shrinks. After a huge tensor, `fork` would then fail."""
    with mock.patch("nemo_ext.cli.measuring.timing._mallopt", return_value=True):
        yield


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The manifest of 24 strings of spoken digits at 16 kHz."""
    from nemo_ext.cli.toys.synthetic_speech import write_corpus

    return write_corpus(tmp_path_factory.mktemp("corpus") / "digits.json", 24)


@pytest.fixture(params=TARGETS)
def target(request):
    """Each backend on each device, so that one test body serves them all."""
    return request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
