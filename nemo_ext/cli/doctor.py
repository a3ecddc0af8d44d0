"""Check the installation: versions, the YAML names, and which backends run and agree with the reference.

Exits with status 1 if anything failed, and gives the fix for each failure.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from typing import Any, NamedTuple

_REINSTALL = "reinstall nemo_ext with plain `pip install` into the environment that runs the training script"
_VERSIONS = {"nemo_toolkit": ">=3.0.0,<3.1", "torch": ">=2.7", "lightning": ">2.2.1,<=2.4.0", "numba": ">=0.61"}
_BUILD_FROM_YAML = """
from nemo.core.classes.common import safe_instantiate
for name in ("FusedMelPreprocessor", "FastSpecAugment"):
    safe_instantiate({"_target_": "nemo.collections.ext." + name})
"""


class Finding(NamedTuple):
    status: str
    text: str
    fix: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are no options."""


def run(args: argparse.Namespace) -> int:
    failures = 0
    for check in (_versions, _entry_point, _collection, _backends):
        for finding in check():
            print(f"{finding.status:<5}{finding.text}" + (finding.fix and f"\n     Fix: {finding.fix}."), flush=True)
            failures += finding.status == "FAIL"
    print(f"{failures} of these checks failed." if failures else "All is well.")
    return int(failures > 0)


def _versions() -> Iterator[Finding]:
    from packaging.specifiers import SpecifierSet

    for package, wanted in _VERSIONS.items():
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            yield Finding("FAIL", f"{package} is not installed", f"pip install '{package}{wanted}'")
            continue
        if SpecifierSet(wanted).contains(version, prereleases=True):
            yield Finding("ok", f"{package} {version}")
        else:
            yield Finding("FAIL", f"{package} {version} is outside {wanted}", f"pip install '{package}{wanted}'")


def _entry_point() -> Iterator[Finding]:
    if "nemo_ext" in metadata.entry_points(group="lightning.pytorch.callbacks_factory").names:
        yield Finding("ok", "Lightning will read NEMO_EXT_CALLBACKS")
    else:
        yield Finding("FAIL", "Lightning does not know of NEMO_EXT_CALLBACKS", _REINSTALL)
    if (path := os.environ.get("NEMO_EXT_CALLBACKS")) and not os.access(path, os.R_OK):
        yield Finding("FAIL", f"NEMO_EXT_CALLBACKS names {path}, which cannot be read", "correct it or unset it")


def _collection() -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as elsewhere:  # a checkout in the working folder must not help
        child = subprocess.run(
            [sys.executable, "-c", _BUILD_FROM_YAML], cwd=elsewhere, capture_output=True, check=False
        )
    if child.returncode == 0:
        yield Finding("ok", "nemo.collections.ext resolves in a fresh process")
        return
    cause = (child.stderr.decode(errors="replace").strip().splitlines() or ["no message"])[-1]
    if "UnsafeTargetError" in cause and "nemo.collections.ext" in cause:
        cause = "NeMo cannot import it; nemo_ext.pth is not read under `pip install --target` or PYTHONPATH"
    fix = f"{_REINSTALL}, or put `import nemo_ext` at the top of the script"
    yield Finding("FAIL", f"nemo.collections.ext does not resolve in a fresh process: {cause}", fix)


def _backends() -> Iterator[Finding]:
    try:
        import torch
    except ImportError as error:
        yield Finding("FAIL", f"torch does not import: {error}", "pip install --force-reinstall torch")
        return
    yield _kernels("numba", torch.device("cpu"), "pip install --upgrade numba, or set `backend: torch`")
    for index in range(torch.cuda.device_count()):
        fix = "install the Triton version that your torch requires and a C compiler, or set `backend: torch`"
        yield _kernels("triton", torch.device("cuda", index), fix)
    if not torch.cuda.is_available():
        yield Finding("-", "triton was not checked: torch sees no CUDA device")


def _kernels(backend: str, device: Any, fix: str) -> Finding:
    """Asking for a backend by name runs each op's check against the reference, and raises if it fails."""
    import torch

    from nemo_ext.ops.backend import BackendError, implementation
    from nemo_ext.ops.log_mel.options import LogMelOptions
    from nemo_ext.ops.normalize.options import PER_FEATURE

    variants = [
        ("log_mel", (LogMelOptions(dither=1e-5, normalize=PER_FEATURE), 400, 80, False, torch.float32)),
        ("normalize", (PER_FEATURE, True, torch.float32)),
        ("masks", True),
        ("masks", (torch.float32, False, False)),
    ]
    try:
        for op, variant in variants:
            implementation(op, backend, device, variant)
    except BackendError as error:
        return Finding("FAIL", f"{backend} on {device}: {error}", fix)
    return Finding("ok", f"{backend} on {device}: front end, normalizer and masks agree with the torch reference")
