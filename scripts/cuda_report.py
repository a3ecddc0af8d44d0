#!/usr/bin/env python3
"""Run every CUDA test and benchmark, and write a Markdown report to paste into the docs.

It needs only torch, triton and pytest, and this checkout need not be installed. Where NeMo is missing, the
tests that need it are left out and the baseline is our own reference path; the report says which.
"""

import argparse
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from nemo_ext.formats.files import atomic_output, check_output  # noqa: E402

BUDGET_SECONDS = 460
PYTEST = ["python", "-m", "pytest", "-q", "--tb=short", "--disable-warnings"]
NEMO_EXT = ["python", "-m", "nemo_ext"]


def steps(device: str, has_nemo: bool) -> list[tuple[str, list[str], int]]:
    """Each step's title, command and most seconds, the most wanted first."""
    selection = ["-m", "cuda"] if device == "cuda" else ["-k", "torch"]
    small = (
        []
        if device == "cuda"
        else ["--rows", "1", "--rounds", "1", "--skip", "compile", "kernels", "scaling", "memory", "first-call", "step"]
    )
    chosen = [
        (
            "Tests that need only torch",
            [*PYTEST, *selection, "tests/ops", "tests/offload", "tests/data/test_prefetcher.py"],
            170,
        ),
        ("Kernels", [*NEMO_EXT, "bench", "--device", device, *small], 170),
        ("Offload", [*NEMO_EXT, "bench", "offload"], 90),
        ("Prefetch", [*NEMO_EXT, "bench", "prefetch", "--device", device], 90),
    ]
    if device == "cuda":
        sanitizer = ["compute-sanitizer", "--error-exitcode", "1", *PYTEST, "-k", "triton-cuda"]
        chosen.append(
            (
                "Memory checks",
                [*sanitizer, *(f"tests/ops/test_{op}.py" for op in ("log_mel", "normalize", "masks"))],
                120,
            )
        )
    if has_nemo and device == "cuda":
        chosen.append(("Tests against NeMo", [*PYTEST, *selection, "tests/asr", "tests/tts", "tests/callbacks"], 400))
    return chosen


def run(command: list[str], seconds: float) -> tuple[str, str]:
    """The outcome and the output."""
    if command[0] != "python" and not shutil.which(command[0]):
        return f"not run: {command[0]} is not installed", ""
    if seconds < 5:
        return "FAILED: no time was left for it; raise --seconds", ""
    # With torch's caching allocator, an overrun lands in memory that the sanitizer takes for valid.
    environment = os.environ | ({} if command[0] == "python" else {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
    command = [sys.executable if word == "python" else word for word in command]
    try:
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired as stopped:
        return f"FAILED: stopped after {seconds:.0f} s; raise --seconds", (stopped.stdout or b"").decode(
            errors="replace"
        )
    output = done.stdout + done.stderr[-3000:] * bool(done.returncode)
    return f"FAILED with status {done.returncode}" if done.returncode else "passed", output.decode(errors="replace")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=Path("cuda-report.md"), help="default: %(default)s")
    parser.add_argument("--seconds", type=int, default=BUDGET_SECONDS, help="for everything (default: %(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="check this script on the CPU; it measures nothing")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    check_output(args.output)

    import torch

    from nemo_ext.measuring.report import hardware

    if not args.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; run this on a GPU machine, or pass --rehearse")
    device, has_nemo = "cpu" if args.rehearse else "cuda", importlib.util.find_spec("nemo") is not None
    baseline = "stock NeMo" if has_nemo else "nemo_ext's plain-torch reference path, because NeMo is not installed"
    sections = [
        "# Rehearsal, with no GPU" if args.rehearse else "# CUDA report",
        hardware(device),
        f"Baseline: {baseline}.",
    ]
    failed = False
    for title, command, share in steps(device, has_nemo):
        outcome, output = run(command, min(share * args.seconds / BUDGET_SECONDS, deadline - time.monotonic()))
        print(f"{title}: {outcome}", flush=True)
        failed |= outcome.startswith("FAILED")
        body = (
            output.strip()
            if command[:3] == NEMO_EXT and outcome == "passed"
            else f"````\n{output[-6000:].strip()}\n````"
        )
        sections += [f"## {title}", f"`{shlex.join(command)}`: {outcome}", *[body] * bool(output)]
        with atomic_output(args.output) as partial:
            partial.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    print(f"Wrote {args.output}.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
