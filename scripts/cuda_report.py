#!/usr/bin/env python3
"""Run every CUDA test and benchmark, and write a Markdown report to paste into the docs.

The report is rewritten as each row comes, so a run that is cut short keeps what it measured. It needs only torch,
triton and pytest, and this checkout need not be installed. Where NeMo is missing, what needs it is left out and the
baseline is our own reference path; the report says which.
"""

import argparse
import functools
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from nemo_ext.errors import InputError  # noqa: E402
from nemo_ext.formats.files import atomic_output, check_output  # noqa: E402

BUDGET_SECONDS = 560
PYTEST = ["python", "-m", "pytest", "-v", "--tb=short", "--disable-warnings", "--continue-on-collection-errors"]
BENCH = ["python", "-m", "nemo_ext", "bench"]
NO_TESTS = 5  # pytest's status
POLL_SECONDS = 0.2


class Step(NamedTuple):
    """`share` weighs its part of the time that is left when it starts. `rehearsal` stands in for it on a CPU."""

    name: str
    share: int
    command: list[str]
    rehearsal: list[str]
    needs_nemo: bool = False

    def rehearsed(self) -> "Step":
        only_starts = self.rehearsal[-1] in ("--help", "--version")
        return self._replace(command=self.rehearsal, share=10 if only_starts else 100)


def steps(has_nemo: bool) -> list[Step]:
    """The most wanted first, and the slow ones last."""

    def benchmark(name: str, share: int, *options: str, needs_nemo: bool = False) -> Step:
        return Step(name, share, [*BENCH, name, *options], [*BENCH, name, "--help"], needs_nemo)

    on_gpu = ("--device", "cuda")
    tests = ["tests"] if has_nemo else ["tests/ops", "tests/offload", "tests/data/test_prefetcher.py"]
    a_few_tests = [*PYTEST, "-k", "torch and not cuda", "tests/ops/test_masks.py"]
    kernel_tests = [f"tests/ops/test_{op}.py" for op in ("log_mel", "normalize", "masks", "mask_modes")]
    sanitized = ["compute-sanitizer", "--error-exitcode", "1", *PYTEST, "-k", "triton-cuda", *kernel_tests]
    quick_parts, slow_parts = ("scaling", "memory", "launches"), ("compile", "first-call", "step")
    tiny_kernels = [
        *BENCH,
        "kernels",
        "--rows",
        "1",
        "--rounds",
        "1",
        "--threads",
        "1",
        "--skip",
        *quick_parts,
        *slow_parts,
    ]
    return [
        benchmark("job", 90, *on_gpu, needs_nemo=True),
        benchmark("encoder", 45, *on_gpu, needs_nemo=True),
        benchmark("transducer", 50, *on_gpu, needs_nemo=True),
        Step("kernels", 40, [*BENCH, "kernels", *on_gpu, "--skip", *slow_parts], tiny_kernels),
        Step("tests", 130, [*PYTEST, "-m", "cuda and not slow", *tests], a_few_tests),
        benchmark("emtts", 40, *on_gpu, needs_nemo=True),
        benchmark("offload", 30),
        benchmark("prefetch", 30, *on_gpu),
        Step("memory-checks", 40, sanitized, ["compute-sanitizer", "--version"]),
        Step("slow-tests", 35, [*PYTEST, "-m", "cuda and slow", *tests], [*PYTEST, "--version"]),
        Step("slow-kernels", 30, [*BENCH, "kernels", *on_gpu, "--skip", "kernels", *quick_parts], [*BENCH, "--help"]),
    ]


def run(command: list[str], seconds: float, on_output: Callable[[str], None] = lambda output: None) -> tuple[str, str]:
    """The outcome and the output. `on_output` gets all the output so far, whenever there is more."""
    if command[0] != "python" and not shutil.which(command[0]):
        return f"not run: {command[0]} is not installed", ""
    if seconds < 1:
        return "FAILED: no time was left for it; raise --seconds", ""
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if command[0] != "python":
        # With torch's caching allocator, an overrun lands in memory that the sanitizer takes for valid.
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    words = [sys.executable if word == "python" else word for word in command]

    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        with out.open("wb") as stdout, err.open("wb") as stderr:
            child = subprocess.Popen(
                words, cwd=ROOT, env=environment, stdout=stdout, stderr=stderr, start_new_session=True
            )
        status = follow(child, out, time.monotonic() + seconds, on_output)
        output, errors = (path.read_text(encoding="utf-8", errors="replace") for path in (out, err))
    if status is None:
        return f"FAILED: stopped after {seconds:.0f} s; raise --seconds, or use --only", output
    if status == NO_TESTS and "pytest" in command:
        return "not run: there are no such tests", ""
    return (f"FAILED with status {status}", output + errors[-3000:]) if status else ("passed", output)


def follow(child: subprocess.Popen, out: Path, deadline: float, on_output: Callable[[str], None]) -> int | None:
    """The child's status, or None at the deadline. However this ends, none of its workers stays on the GPU."""
    seen = ""
    try:
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                return child.wait(POLL_SECONDS)
            if (output := out.read_text(encoding="utf-8", errors="replace")) != seen:
                on_output(seen := output)
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def section(name: str, command: list[str], outcome: str, output: str) -> str:
    body = output.strip()
    if "pytest" in command:
        lines = body.splitlines()
        others = [line for line in lines if " PASSED " not in line]
        body = "\n".join(others)[-6000:] + f"\n({len(lines) - len(others)} passed)"
    is_markdown = command[: len(BENCH)] == BENCH and "--help" not in command and "with status" not in outcome
    parts = [f"## {name}", f"`{shlex.join(command)}`: {outcome}", body if is_markdown else f"````\n{body}\n````"]
    return "\n\n".join(parts if output.strip() else parts[:2])


def run_steps(chosen: list[Step], heading: str, path: Path, deadline: float) -> bool:
    """Run each step in its share of the time left, keep the report at `path` current, and say whether none failed."""
    sections = {step.name: section(step.name, step.command, "not reached", "") for step in chosen}

    def record(step: Step, outcome: str, output: str) -> None:
        sections[step.name] = section(step.name, step.command, outcome, output)
        with atomic_output(path) as partial:
            partial.write_text("\n\n".join([heading, *sections.values()]) + "\n", encoding="utf-8")

    outcomes = []
    for index, step in enumerate(chosen):
        seconds = (deadline - time.monotonic()) * step.share / sum(later.share for later in chosen[index:])
        record(step, "unfinished", "")
        outcome, output = run(step.command, seconds, functools.partial(record, step, "unfinished"))
        record(step, outcome, output)
        print(f"{step.name}: {outcome}", flush=True)
        outcomes.append(outcome)
    return not any(outcome.startswith("FAILED") for outcome in outcomes)


def parse_arguments(names: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=Path("cuda-report.md"), help="default: %(default)s")
    parser.add_argument("--seconds", type=int, default=BUDGET_SECONDS, help="for everything (default: %(default)s)")
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="STEP", help=f"of: {', '.join(names)}"
    )
    parser.add_argument("--rehearse", action="store_true", help="check this script on the CPU; it measures nothing")
    return parser.parse_args()


def main() -> int:
    has_nemo = importlib.util.find_spec("nemo") is not None
    args = parse_arguments([step.name for step in steps(has_nemo)])
    deadline = time.monotonic() + args.seconds
    check_output(args.output)

    import torch

    from nemo_ext.measuring.report import hardware

    if not args.rehearse and not torch.cuda.is_available():
        raise InputError("torch sees no CUDA device; run this on a GPU machine, or pass --rehearse.")
    chosen = [step.rehearsed() if args.rehearse else step for step in steps(has_nemo) if step.name in args.only]
    left_out = [step.name for step in chosen if step.needs_nemo and not has_nemo]
    if len(left_out) == len(chosen):
        raise InputError(f"{', '.join(left_out)} cannot run without NeMo; install it, or choose other steps.")
    baseline = "stock NeMo" if has_nemo else "nemo_ext's plain-torch reference path, because NeMo is not installed"
    heading = [
        "# Rehearsal, with no GPU" if args.rehearse else "# CUDA report",
        hardware("cpu" if args.rehearse else "cuda"),
        f"Baseline: {baseline}." + (f" Left out: {', '.join(left_out)}." if left_out else ""),
    ]
    chosen = [step for step in chosen if step.name not in left_out]
    has_passed = run_steps(chosen, "\n\n".join(heading), args.output, deadline)
    print(f"Wrote {args.output}.")
    return int(not has_passed)


if __name__ == "__main__":
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for ending in [signal.SIGINT, signal.SIGTERM] + ([] if is_under_nohup else [signal.SIGHUP]):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))  # so that the running step is ended too
    try:
        sys.exit(main())
    except InputError as error:
        print(f"cuda_report.py: {error}", file=sys.stderr)
        sys.exit(2)
