import logging
import random
import sys

import pytest
import torch

from nemo_ext import normalize_batch
from nemo_ext.cli.bench.kernels.contenders import triangular_filters
from nemo_ext.ops import backend
from nemo_ext.ops.log_mel import log_mel
from nemo_ext.ops.log_mel.reference import LogMelOptions
from nemo_ext.ops.normalize.options import PER_FEATURE
from tests.support.signals import noise

FEATURES, LENGTHS = noise(2, 3, 50), torch.tensor([50, 50])
EXPECTED = (FEATURES - FEATURES.mean(2, keepdim=True)) / (FEATURES.std(2, keepdim=True) + 1e-5)


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    for each in backend.all_kernel_sets():
        monkeypatch.setattr(each, "_choices", {})
        monkeypatch.setattr(each, "_failures", {})
    backend._log_once.cache_clear()


@pytest.fixture
def kernel_target(target, monkeypatch):
    """A kernel that `auto` would pick; the interpreter stands in for a GPU."""
    if target.backend == "torch":
        pytest.skip("the reference is not checked against itself")
    monkeypatch.setitem(backend.NATIVE_BACKENDS, target.device, target.backend)
    return target


def break_kernel(monkeypatch, target, fault):
    name = f"nemo_ext.ops.normalize.{'cpu' if target.backend == 'numba' else 'cuda'}"
    if fault == "missing":
        monkeypatch.delattr(name, raising=False)
        monkeypatch.setitem(sys.modules, name, None)
    elif fault == "wrong":
        monkeypatch.setattr(f"{name}.normalize", lambda features, *_: (features, features))
    else:
        monkeypatch.setattr(f"{name}.normalize", lambda *_: 1 / 0)


FAULTS = [("missing", "ModuleNotFoundError"), ("wrong", "disagrees with the reference"), ("crashing", "ZeroDivision")]


@pytest.mark.parametrize(("fault", "cause"), FAULTS)
def test_auto_warns_once_and_falls_back(kernel_target, monkeypatch, fault, cause):
    break_kernel(monkeypatch, kernel_target, fault)
    features = FEATURES.to(kernel_target.device)
    with pytest.warns(UserWarning, match=cause) as caught:
        result, _, _ = normalize_batch(features, LENGTHS, "per_feature")
        normalize_batch(features, LENGTHS, "all_features")
    assert len(caught) == 1
    torch.testing.assert_close(result.cpu(), EXPECTED)


@pytest.mark.parametrize(("fault", "cause"), FAULTS)
def test_a_named_backend_raises_instead(kernel_target, monkeypatch, fault, cause):
    break_kernel(monkeypatch, kernel_target, fault)
    with pytest.raises(backend.BackendError, match=cause):
        normalize_batch(FEATURES.to(kernel_target.device), LENGTHS, "per_feature", backend=kernel_target.backend)


def front_end(device, requested="auto", **options):
    tensors = (noise(1, 800), torch.tensor([800]), torch.ones(400), triangular_filters(8, 512, 16000))
    return log_mel(*(tensor.to(device) for tensor in tensors), LogMelOptions(**options), backend=requested)[0]


def test_the_check_disturbs_no_generator(kernel_target):
    def seeded_call():
        torch.manual_seed(0)
        random.seed(0)
        features = front_end(kernel_target.device, dither=0.1)
        return (
            features.tolist(),
            torch.rand(1, device=kernel_target.device).item(),
            torch.rand(1).item(),
            random.random(),
        )

    assert seeded_call() == seeded_call()


def test_the_check_passes_when_the_job_allows_coarse_matrix_products(kernel_target):
    torch.set_float32_matmul_precision("medium")
    try:
        features = front_end(kernel_target.device, kernel_target.backend, normalize=PER_FEATURE)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert features[..., :5].std(2).cpu().flatten().tolist() == pytest.approx([1] * 8, abs=1e-3)


def test_the_choice_is_logged_once_with_its_reason(kernel_target, caplog):
    with caplog.at_level(logging.INFO, "nemo_ext.ops"):
        for power in (2.0, 2.0, 1.5, 1.5):
            front_end(kernel_target.device, power=power)
    fast, slow = (record.getMessage() for record in caplog.records if record.name == "nemo_ext.ops")
    assert f"runs on {kernel_target.backend}" in fast
    assert "runs on torch" in slow and "lacks mag_power=1.5" in slow


def test_a_named_kernel_refuses_an_option_it_lacks(kernel_target):
    with pytest.raises(backend.BackendError, match="lacks frame_splicing"):
        front_end(kernel_target.device, kernel_target.backend, splicing=2)


def test_triton_refuses_cpu_tensors_outside_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(backend.BackendError, match="does not run on cpu tensors"):
        front_end("cpu", "triton")


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="use one of auto, numba, triton, torch"):
        front_end("cpu", "cuda")


def test_one_kernels_failure_leaves_the_other_ops_on_theirs(kernel_target, monkeypatch):
    break_kernel(monkeypatch, kernel_target, "wrong")
    with pytest.warns(UserWarning, match="disagrees"):
        normalize_batch(FEATURES.to(kernel_target.device), LENGTHS, "per_feature")
    assert front_end(kernel_target.device, kernel_target.backend).isfinite().all()
