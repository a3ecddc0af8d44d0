"""The checks behind `nemo-ext doctor`."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from nemo_ext.replacements import REPLACEMENTS

_REINSTALL = "reinstall nemo_ext with plain `pip install` into the environment that runs the training script"
_BUILD_FROM_YAML = f"""
from nemo.core.classes.common import safe_instantiate
for target in {[replacement.target for replacement in REPLACEMENTS]}:
    safe_instantiate({{"_target_": target, "_partial_": True}})
"""


class Finding(NamedTuple):
    status: str
    text: str
    fix: str = ""


def count_failures() -> int:
    """Run every check, and print each finding as it comes."""
    failures = 0
    for check in (_versions, _entry_point, _collection, _backends):
        for finding in check():
            print(f"{finding.status:<5}{finding.text}" + (finding.fix and f"\n     Fix: {finding.fix}."), flush=True)
            failures += finding.status == "FAIL"
    print(f"{failures} of these checks failed." if failures else "All is well.")
    return failures


def _bounded_requirements() -> dict[str, str]:
    """The versions that our package's metadata asks for, and those of Lightning that NeMo's asks for."""
    ours = [Requirement(line) for line in _requirements_of("nemo_ext")]
    of_nemo = [Requirement(line) for line in _requirements_of("nemo_toolkit")]
    wanted = [each for each in ours if each.marker is None] + [each for each in of_nemo if each.name == "lightning"]
    return {each.name: str(each.specifier) for each in wanted if each.specifier}


def _requirements_of(package: str) -> list[str]:
    try:
        return metadata.requires(package) or []
    except metadata.PackageNotFoundError:
        return []  # Another check says so.


def _versions() -> Iterator[Finding]:
    for package, wanted in _bounded_requirements().items():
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
    yield _kernels("numba", "cpu", "pip install --upgrade numba, or set `backend: torch`")
    for index in range(torch.cuda.device_count()):
        fix = "install the Triton version that your torch requires and a C compiler, or set `backend: torch`"
        yield _kernels("triton", f"cuda:{index}", fix)
    if not torch.cuda.is_available():
        yield Finding("-", "triton was not checked: torch sees no CUDA device")


def _kernels(backend: str, device: str, fix: str) -> Finding:
    """Asking for a backend by name runs each op's check against the reference, and raises if it fails."""
    import torch

    from nemo_ext.ops.backend import BackendError
    from nemo_ext.ops.op import all_ops

    try:
        for op in all_ops():
            for variant in op.typical_variants:
                op.kernels(backend, torch.device(device), variant)
    except BackendError as error:
        return Finding("FAIL", f"{backend} on {device}: {error}", fix)
    names = ", ".join(sorted(op.name for op in all_ops()))
    return Finding("ok", f"{backend} on {device}: {names} agree with the torch reference")
