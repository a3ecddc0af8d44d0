"""Check the installation: versions, the YAML names, and which backends run and agree with the reference.

Exits with status 1 if anything failed, and gives the fix for each failure.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from nemo_ext.progress import say
from nemo_ext.replacements import REPLACEMENTS

_REINSTALL = "reinstall nemo_ext with plain `pip install` into the environment that runs the training script"
_NEMO_IS_BROKEN, _OURS_IS_BROKEN = 11, 12
# NeMo reports any failed import as an unsafe target, so each suspect is also imported on its own.
_BUILD_FROM_YAML = f"""
import importlib.util, sys, traceback

def import_or_exit(status, modules):
    try:
        for module in modules:
            importlib.import_module(module)
    except Exception:
        traceback.print_exc()
        sys.exit(status)

import_or_exit({_NEMO_IS_BROKEN}, ["nemo.collections.asr"])
from nemo.core.classes.common import safe_instantiate
try:
    for target in {[replacement.target for replacement in REPLACEMENTS]}:
        safe_instantiate({{"_target_": target, "_partial_": True}})
except Exception:
    if importlib.util.find_spec("nemo_ext"):
        import_or_exit({_OURS_IS_BROKEN}, {[replacement.home for replacement in REPLACEMENTS]})
    raise
"""


class Finding(NamedTuple):
    status: str
    text: str
    fix: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are no options."""


def run(args: argparse.Namespace) -> int:
    """Run every check, and print each finding as it comes."""
    failures = 0
    for check in (_versions, _entry_point, _collection, _backends):
        for finding in check():
            print(f"{finding.status:<5}{finding.text}" + (finding.fix and f"\n     Fix: {finding.fix}."), flush=True)
            failures += finding.status == "FAIL"
    print(f"{failures} of these checks failed." if failures else "All is well.")
    return int(failures > 0)


def _bounded_requirements() -> dict[str, str]:
    """The versions that our package's metadata asks for, and those of Lightning that NeMo's asks for."""
    from packaging.requirements import Requirement

    ours = [Requirement(line) for line in _requirements_of("nemo_ext")]
    nemos = [Requirement(line) for line in _requirements_of("nemo_toolkit")]
    wanted = [each for each in ours if each.marker is None] + [each for each in nemos if each.name == "lightning"]
    return {each.name: str(each.specifier) for each in wanted if each.specifier}


def _requirements_of(package: str) -> list[str]:
    from importlib import metadata

    try:
        return metadata.requires(package) or []
    except metadata.PackageNotFoundError:
        return []  # Another check says so.


def _versions() -> Iterator[Finding]:
    from importlib import metadata

    from packaging.specifiers import SpecifierSet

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
    from importlib import metadata

    if "nemo_ext" in metadata.entry_points(group="lightning.pytorch.callbacks_factory").names:
        yield Finding("ok", "Lightning will read NEMO_EXT_CALLBACKS")
    else:
        yield Finding("FAIL", "Lightning does not know of NEMO_EXT_CALLBACKS", _REINSTALL)
    if (path := os.environ.get("NEMO_EXT_CALLBACKS")) and (Path(path).is_dir() or not os.access(path, os.R_OK)):
        yield Finding(
            "FAIL", f"NEMO_EXT_CALLBACKS names {path}, which is not a file that can be read", "correct it or unset it"
        )


def _collection() -> Iterator[Finding]:
    say("Importing NeMo in a fresh process")
    with tempfile.TemporaryDirectory() as elsewhere:  # a checkout in the working folder must not help
        child = subprocess.run(
            [sys.executable, "-c", _BUILD_FROM_YAML], cwd=elsewhere, capture_output=True, check=False
        )
    if child.returncode == 0:
        yield Finding("ok", "nemo.collections.ext resolves in a fresh process")
        return
    yield _why_unresolved(child.returncode, (child.stderr.decode(errors="replace").strip().splitlines() or [""])[-1])


def _why_unresolved(status: int, cause: str) -> Finding:
    if status < 0:
        return Finding(
            "FAIL",
            f"importing NeMo ended with signal {-status}",
            "check that `import nemo.collections.asr` has enough memory, and that torch suits this machine",
        )
    if status == _NEMO_IS_BROKEN:
        return Finding("FAIL", f"NeMo's ASR collection does not import: {cause}", "pip install 'nemo_toolkit[asr]'")
    if status == _OURS_IS_BROKEN:
        return Finding(
            "FAIL",
            f"nemo_ext does not import with this NeMo: {cause}",
            "install the versions that nemo_ext asks for; `pip check` lists those that differ",
        )
    if "UnsafeTargetError" in cause and "nemo.collections.ext" in cause:
        cause = "NeMo cannot import it; nemo_ext.pth is not read under `pip install --target` or PYTHONPATH"
    fix = f"{_REINSTALL}, or put `import nemo_ext` at the top of the script"
    return Finding("FAIL", f"nemo.collections.ext does not resolve in a fresh process: {cause}", fix)


def _backends() -> Iterator[Finding]:
    try:
        import torch
    except (ImportError, OSError) as error:
        yield Finding("FAIL", f"torch does not import: {error}", "pip install --force-reinstall torch")
        return
    yield from _kernels("numba", "cpu")
    if not torch.cuda.is_available():
        cause = "torch sees no CUDA device" if torch.backends.cuda.is_built() else "this torch was built without CUDA"
        yield Finding("-", f"triton was not checked: {cause}")
        return
    for index in range(torch.cuda.device_count()):
        yield from _kernels("triton", f"cuda:{index}")


def _kernels(backend: str, device: str) -> Iterator[Finding]:
    """Asking for a backend by name runs an op's check against the reference, and raises if it fails."""
    import torch

    from nemo_ext.ops.backend import BackendError, all_kernel_sets

    if obstacle := _obstacle(backend):
        yield obstacle
        return
    agreeing = []
    for op in sorted(all_kernel_sets(), key=lambda op: op.name):
        say(f"Checking the {backend} kernels of {op.name}; the first time, they are compiled")
        try:
            for variant in op.typical_variants:
                op.kernels(backend, torch.device(device), variant)
        except BackendError as error:
            yield Finding("FAIL", f"{backend} on {device}: {error}", _kernel_fix(backend, op.name))
        except torch.OutOfMemoryError:
            yield Finding(
                "FAIL", f"{device} has no free memory for the check of {op.name}", "run it when the GPU is idle"
            )
        else:
            agreeing.append(op.name)
    if agreeing:
        yield Finding("ok", f"{backend} on {device}: {', '.join(agreeing)} agree with the torch reference")


def _obstacle(backend: str) -> Finding | None:
    """What stops every kernel of `backend`, if anything does."""
    install = "pip install --upgrade numba" if backend == "numba" else "install the Triton that your torch requires"
    try:
        compiler = import_module(backend)
    except (ImportError, OSError) as error:
        return Finding("FAIL", f"{backend} does not import: {error}", install)
    if backend == "numba" and compiler.config.DISABLE_JIT:
        return Finding("FAIL", "NUMBA_DISABLE_JIT is set, so no CPU kernel compiles", "unset it")
    if backend == "triton" and not any(map(shutil.which, (os.environ.get("CC", ""), "gcc", "clang"))):
        return Finding("FAIL", "Triton finds no C compiler to build its launchers", "install gcc, or set CC")
    return None


def _kernel_fix(backend: str, op: str) -> str:
    report = f"report it with this output; until then `backend: auto` runs {op} on torch"
    if backend == "numba":  # A damaged numba cache is rebuilt automatically.
        return report
    return f"point TRITON_CACHE_DIR at an empty folder, in case the cache is damaged or full. If it persists, {report}"
