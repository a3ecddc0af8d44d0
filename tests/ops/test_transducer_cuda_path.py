"""What can be shown of the transducer on CUDA without a GPU."""

import json
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.processes import ROOT, python
from tests.support.transducer_cases import assert_same, forward_algorithm, fused, fused_losses, make_case


@pytest.mark.slow
def test_every_kernel_builds_for_a100_and_h100_without_spills_and_once_for_all_sizes():
    pytest.importorskip("triton")
    built = json.loads(python("-m", "tests.ops.transducer_triton_build", env={"TRITON_INTERPRET": None}).stdout)
    source = (ROOT / "nemo_ext/ops/transducer/cuda.py").read_text()
    names = re.findall(r"@kernel\ndef (\w+)", source)
    assert {(each["kernel"], each["chip"]) for each in built["builds"]} == {
        (n, chip) for n in names for chip in (80, 90)
    }
    assert [each for each in built["builds"] if each["spilled_bytes"] or each["shared_bytes"] > 48 * 1024] == []
    assert built["specializations"] == 1


@pytest.mark.slow
def test_tdt_with_fastemit_clamp_and_omega_is_that_of_stocks_cuda_kernels(tmp_path):
    python("-m", "tests.ops.transducer_simulation", tmp_path / "out.json", env={"NUMBA_ENABLE_CUDASIM": 1})
    cases = json.loads((tmp_path / "out.json").read_text())
    assert cases["impossible"]["stock"][1] > 9000
    for name, case in cases.items():
        assert case["ours"] == pytest.approx(case["stock"], rel=1e-6), name
        assert case["gradient_error"] < 1e-5, name


def step(device, backend):
    case = make_case([3, 2], [2, 1], dropout=0.1, durations=(0, 1, 2))
    case = case._replace(**{name: getattr(case, name).to(device) for name in ("frames", "targets", "tokens")})
    leaves = [each.to(device).requires_grad_() for each in case.inputs]
    fused_losses(case, leaves, backend)  # the first use runs the probe
    return lambda: fused_losses(case, leaves, backend).sum().backward()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_step_reads_values_back_twice(backend, monkeypatch):
    pytest.importorskip(backend)
    work, reads, tolist = step("cuda" if torch.cuda.is_available() else "cpu", backend), [], torch.Tensor.tolist

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            has_mask = "index" in func.__name__ and any(
                getattr(each, "dtype", None) == torch.bool for each in (args[1] if isinstance(args[1], list) else ())
            )
            is_unsized = "repeat_interleave" in func.__name__ and not (kwargs or {}).get("output_size")
            if has_mask or is_unsized or func.__name__.startswith(("nonzero", "_local_scalar", "masked_select")):
                reads.append(func.__name__)
            return func(*args, **(kwargs or {}))

    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append("tolist") or tolist(tensor))
    with Watcher():
        work()
    assert reads == ["tolist", "nonzero.default"]


@pytest.mark.cuda
def test_cuda_itself_sees_two_syncs_a_step():
    work = step("cuda", "triton")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning) as caught:
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) <= 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("frames", "tokens", "device"), [(4, 6, "cpu"), pytest.param(400, 300, "cuda", marks=pytest.mark.cuda)]
)
def test_the_lattice_kernel_takes_a_diagonal_longer_than_its_block(frames, tokens, device, monkeypatch):
    cuda = pytest.importorskip("nemo_ext.ops.transducer.cuda")
    if device == "cpu":
        if torch.cuda.is_available():
            pytest.skip("the kernels run on the real GPU instead")
        monkeypatch.setattr(cuda, "_ARC_BLOCK", 16)
    case = make_case([frames, 5], [tokens, 4], durations=(0, 1, 2))
    assert_same(fused(case, ("triton", device)), forward_algorithm(case))
