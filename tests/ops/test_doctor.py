"""`doctor` names the cause that a failure has, and the fix for that cause."""

import sys

import pytest

from nemo_ext.cli import doctor
from nemo_ext.ops import backend
from nemo_ext.ops.masks import KERNEL_SET as MASKS
from nemo_ext.ops.normalize import KERNEL_SET as NORMALIZE


def test_a_wrong_kernel_is_named_alone_and_numba_is_not_blamed(monkeypatch):
    monkeypatch.setattr(backend, "all_kernel_sets", lambda: [NORMALIZE, MASKS])
    monkeypatch.setattr(NORMALIZE, "_choices", {})
    monkeypatch.setattr("nemo_ext.ops.normalize.cpu.normalize", lambda features, *_: (features, features))
    failure, rest = doctor._kernels("numba", "cpu")
    assert failure.status == "FAIL" and "normalize disagrees" in failure.text and "upgrade" not in failure.fix
    assert rest.status == "ok" and "masks agree" in rest.text


def test_a_missing_numba_is_one_failure_with_its_pip_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    (failure,) = doctor._kernels("numba", "cpu")
    assert "numba does not import" in failure.text and failure.fix == "pip install --upgrade numba"


def test_a_disabled_compiler_is_named(monkeypatch):
    monkeypatch.setattr("numba.config.DISABLE_JIT", 1)
    (failure,) = doctor._kernels("numba", "cpu")
    assert "NUMBA_DISABLE_JIT" in failure.text


def test_triton_without_a_c_compiler_is_told_to_get_one(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    (failure,) = doctor._kernels("triton", "cuda:0")
    assert "install gcc" in failure.fix


@pytest.mark.slow
def test_a_nemo_that_does_not_import_is_not_blamed_on_our_installation(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('a library is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (failure,) = doctor._collection()
    assert failure.text.startswith("NeMo's ASR collection does not import") and "a library is missing" in failure.text
    assert "nemo_ext" not in failure.fix
