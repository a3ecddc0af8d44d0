"""The numba kernels in the places where training code runs them."""

import multiprocessing
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from nemo_ext import normalize_batch
from nemo_ext.cli.bench.kernels.contenders import triangular_filters
from nemo_ext.cli.measuring.memory import peak_extra_bytes
from nemo_ext.ops.log_mel import log_mel
from nemo_ext.ops.log_mel.reference import LogMelOptions
from nemo_ext.ops.masks import apply_masks
from nemo_ext.ops.masks.reference import Masks
from nemo_ext.ops.normalize.options import PER_FEATURE
from tests.support.processes import ROOT, python
from tests.support.signals import float64_log_mel, noise

pytest.importorskip("numba")

WINDOW, FILTERS = torch.hann_window(400), triangular_filters(80, 512, 16000)
AUDIO, LENGTHS = noise(3, 160_000), torch.tensor([160_000, 90_001, 5000])
MASKS = Masks(torch.tensor([[[0, 80, 5, 25]]] * 3, dtype=torch.int32), 1, 0)


def front_end(audio, lengths, **options):
    return log_mel(audio, lengths, WINDOW, FILTERS, LogMelOptions(**options), backend="numba")


def all_three(_=None):
    features, frames = front_end(AUDIO, LENGTHS)
    return apply_masks(
        normalize_batch(features, frames, "per_feature", backend="numba")[0], frames, MASKS, backend="numba"
    )


@pytest.fixture(scope="module")
def truth():
    expected = torch.zeros(3, 80, 1001)
    for row, length in enumerate(LENGTHS):
        raw = float64_log_mel(AUDIO[row, :length], WINDOW, FILTERS, 512, 160)
        expected[row, :, : raw.shape[1]] = (raw - raw.mean(1, keepdim=True)) / (raw.std(1, keepdim=True) + 1e-5)
    expected[:, :, 5:25] = 0
    return expected


def assert_true(result, truth):
    torch.testing.assert_close(result, truth, atol=2e-3, rtol=0)


@pytest.mark.parametrize("threads", [2, 5])
def test_no_bit_depends_on_the_thread_count(set_threads, truth, threads):
    results = []
    for count in (1, threads):
        set_threads(count)
        torch.manual_seed(0)
        results.append([all_three(), front_end(AUDIO, LENGTHS, dither=0.1, normalize=PER_FEATURE)[0]])
        assert torch.get_num_threads() == count
    assert all(map(torch.equal, *results))
    assert_true(results[1][0], truth)


def test_several_threads_may_call_at_once(set_threads, truth):
    set_threads(2)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(all_three, range(12)):
            assert_true(result, truth)


@pytest.mark.slow
@pytest.mark.timeout(200)
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers_run_the_kernels_after_the_parent_has(set_threads, truth, start):
    set_threads(2)
    all_three()
    (result,) = DataLoader([0], collate_fn=all_three, num_workers=1, multiprocessing_context=start)
    assert_true(result, truth)


def test_a_forked_child_that_keeps_its_threads_does_not_hang(set_threads, truth):
    set_threads(2)
    all_three()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(all_three().numpy()), daemon=True)
    child.start()
    assert receiver.poll(60)
    assert_true(torch.from_numpy(receiver.recv()), truth)


def test_an_hour_of_audio_needs_little_beyond_its_output():
    audio = noise(1, 16000).repeat(1, 3600)
    front_end(AUDIO, LENGTHS, normalize=PER_FEATURE)
    peak = peak_extra_bytes(
        lambda: front_end(audio, torch.tensor([audio.shape[1]]), normalize=PER_FEATURE), audio.device
    )
    if peak is None:
        pytest.skip("this system does not report peak memory")
    assert 0.5 < peak / (80 * 360_001 * 4) < 1.2


@pytest.mark.slow
def test_kernels_compile_for_avx2_where_no_cache_can_be_written(tmp_path):
    """Files stand where the cache folders would go, because permissions do not stop root."""
    shutil.copytree(ROOT / "nemo_ext", tmp_path / "nemo_ext", ignore=shutil.ignore_patterns("__pycache__"))
    for package in (tmp_path / "nemo_ext").rglob("__init__.py"):
        (package.parent / "__pycache__").touch()
    (tmp_path / "home").touch()
    environment = {"HOME": tmp_path / "home", "XDG_CACHE_HOME": None, "NUMBA_CACHE_DIR": None}
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        environment |= {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    script = (
        "import nemo_ext; from nemo_ext.cli.doctor import _backends;"
        "from nemo_ext.ops.simd import LANES;"
        "print(nemo_ext.__file__, LANES, next(_backends()).status)"
    )
    assert python("-c", script, cwd=tmp_path, env=environment).stdout.split() == [
        str(tmp_path / "nemo_ext/__init__.py"),
        "8",
        "ok",
    ]
    assert not list(tmp_path.rglob("*.kernel"))
