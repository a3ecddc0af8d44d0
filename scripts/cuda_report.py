#!/usr/bin/env python3
"""Run the CUDA tests and benchmarks, the most valuable first, and write a Markdown report.

Each line is saved as it comes, in the report and in a .json file beside it. A run stops in time for a ten-minute limit;
the same command then carries on from there. This checkout need not be installed. Where NeMo is missing, it needs only
torch, triton, tabulate and pytest; it leaves out the steps that need NeMo, and the baseline is our plain-torch path.
"""

import argparse
import functools
import importlib.util
import json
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
from nemo_ext.files import atomic_output, check_output  # noqa: E402

BUDGET_SECONDS = 540
PYTEST = ["pytest", "-v", "--tb=short", "--disable-warnings", "--continue-on-collection-errors"]
BENCH = ["nemo-ext", "bench"]
NO_TESTS = 5  # pytest's status
POLL_SECONDS = 0.2
PASSED, UNFINISHED = "passed", "unfinished"


class Step(NamedTuple):
    """One command of the report. `rehearsal` replaces it under `--rehearse`, and runs on a CPU."""

    name: str
    command: list[str]
    rehearsal: list[str]
    needs_nemo: bool = True


def steps(has_nemo: bool) -> list[Step]:
    def benchmark(name: str, words: str, on_cpu: str = "--help", needs_nemo: bool = True) -> Step:
        command = [*BENCH, *words.split()]
        return Step(name, command, [*command[:3], *on_cpu.split()], needs_nemo)

    def tests(name: str, *words: str, needs_nemo: bool = True, before: tuple[str, ...] = ()) -> Step:
        return Step(name, [*before, *PYTEST, *words], [*before, *PYTEST, "--collect-only", *words], needs_nemo)

    encoder = "encoder --device cuda --rounds 7 --only training"
    tiny_job = "--device cpu --jobs ctc --layers 1 --width 16 --batch-size 2 --rounds 1"
    everything = ["tests"] if has_nemo else ["tests/ops", "tests/offload", "tests/training/test_prefetcher.py"]
    kernel_tests = [f"tests/ops/test_{op}.py" for op in ("packed", "transducer", "log_mel", "normalize", "masks")]
    sanitizer = ("compute-sanitizer", "--error-exitcode", "1", sys.executable, "-m")
    parity = "triton-cuda and (FastConformer or half_precision or our_masks)"
    return [
        tests("parity", "-k", parity, "tests/asr/encoder/test_triton.py", "tests/asr/encoder/test_dropout.py"),
        benchmark("encoder", encoder, "--layers 1 --rounds 1 --only inference"),
        benchmark("job", "job --device cuda --rounds 5 --jobs hybrid-lhotse hybrid", tiny_job),
        benchmark("encoder-0.6b", f"{encoder} --model 0.6b"),
        benchmark("transducer", "transducer --device cuda"),
        tests("tests", "-m", "cuda and not slow", *everything, needs_nemo=False),
        benchmark("other-jobs", "job --device cuda --rounds 5 --jobs ctc-lhotse ctc transcribe"),
        benchmark("encoder-peers", f"{encoder} inference sdpa recompute limit scaling"),
        benchmark("encoder-adapters", f"{encoder} --model large-adapters"),
        benchmark("long-and-sortformer", "encoder --device cuda --only long sortformer"),
        benchmark("kernels", "kernels --device cuda --skip compile first-call step", needs_nemo=False),
        benchmark("encoder-compile", f"{encoder} compile"),
        tests("memory-checks", "-k", "triton-cuda", *kernel_tests, needs_nemo=False, before=sanitizer),
        benchmark("offload", "offload", needs_nemo=False),
        benchmark("prefetch", "prefetch --device cuda", needs_nemo=False),
        tests("slow-tests", "-m", "cuda and slow", *everything, needs_nemo=False),
        benchmark("slow-kernels", "kernels --device cuda --skip kernels scaling memory launches", needs_nemo=False),
        # Last, because it leaves the process with so large an address space that a loader's workers cannot fork.
        benchmark("emtts", "emtts --device cuda"),
    ]


def serve() -> None:
    """The worker: run each command that comes on standard input, with its output and then its status in files."""
    for line in sys.stdin:
        command, output, status_file = json.loads(line)
        with Path(output).open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        try:
            status = run_in_this_process(command)
        except SystemExit as ending:
            status = ending.code or 0
        with atomic_output(status_file) as partial:
            partial.write_text(str(int(status)))


def run_in_this_process(command: list[str]) -> int:
    if command[0] == PYTEST[0]:
        import pytest

        return pytest.main(command[1:])
    if command[0] == BENCH[0]:
        from nemo_ext.cli.main import main as nemo_ext

        return nemo_ext(command[1:])
    # With torch's caching allocator, an overrun lands in memory that the sanitizer takes for valid.
    return subprocess.call(command, stdin=subprocess.DEVNULL, env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


class Worker:
    """One process for all the steps, so that NeMo is imported once.

    It is replaced after a failure, since its CUDA context may be broken.
    """

    def __init__(self) -> None:
        self.process: subprocess.Popen | None = None

    def run(self, command: list[str], deadline: float, on_output: Callable[[str], None]) -> str:
        """The outcome. `on_output` gets all the output so far, whenever there is more."""
        if command[0] not in (PYTEST[0], BENCH[0]) and not shutil.which(command[0]):
            return f"not run: {command[0]} is not installed"
        if self.process is None:
            start = [sys.executable, "-u", __file__, "--serve"]
            self.process = subprocess.Popen(start, cwd=ROOT, stdin=subprocess.PIPE, text=True, start_new_session=True)
        with tempfile.TemporaryDirectory() as folder:
            output, status_file = Path(folder, "output"), Path(folder, "status")
            output.touch()
            print(json.dumps([command, str(output), str(status_file)]), file=self.process.stdin, flush=True)
            status, seen = None, ""
            while status is None and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
                status = int(status_file.read_text()) if status_file.exists() else self.process.poll()
                if (text := output.read_text(encoding="utf-8", errors="replace")) != seen:
                    on_output(seen := text)
        if status == 0:
            return PASSED
        self.stop()
        if status == NO_TESTS and PYTEST[0] in command:
            return "FAILED: there are no such tests"
        return UNFINISHED if status is None else f"FAILED with status {status}"

    def stop(self) -> None:
        """Its children are killed too, so that none stays on the GPU."""
        if self.process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()
            self.process = None


class Report:
    """Each step's outcome and output, as an earlier run on the same machine left them."""

    def __init__(self, path: Path, heading: str, commands: dict[str, list[str]]) -> None:
        self.path, self.state_path, self.heading, self.commands = path, path.with_suffix(".json"), heading, commands
        self.results: dict[str, list[str]] = {}
        if self.state_path.exists():
            try:
                earlier = json.loads(self.state_path.read_bytes())
                is_ours, self.results = earlier["heading"] == heading, earlier["results"]
            except (ValueError, KeyError, TypeError):
                is_ours = False
            if not is_ours:
                raise InputError(f"{self.state_path} is no report from this machine; move it, or choose another -o.")

    def outcome(self, name: str) -> str:
        return self.results.get(name, ["not reached"])[0]

    def is_settled(self, name: str) -> bool:
        return self.outcome(name) not in ("not reached", UNFINISHED)

    def record(self, name: str, outcome: str, output: str | None = None) -> None:
        self.results[name] = [outcome, self.results[name][1] if output is None else output]
        state = json.dumps({"heading": self.heading, "results": self.results})
        page = "\n\n".join([self.heading, *map(self._section, self.commands)]) + "\n"
        for path, text in ((self.state_path, state), (self.path, page)):
            with atomic_output(path) as partial:
                partial.write_text(text, encoding="utf-8")

    def _section(self, name: str) -> str:
        command, lines = self.commands[name], self.results.get(name, ["", ""])[1].strip().splitlines()
        others = [line for line in lines if " PASSED " not in line]
        body = "\n".join(others)[-8000:] + (f"\n({len(lines) - len(others)} passed)" if others != lines else "")
        return f"## {name}\n\n`{shlex.join(command)}`: {self.outcome(name)}" + (body and f"\n\n````\n{body}\n````")


def run_steps(names: list[str], report: Report, deadline: float) -> None:
    worker = Worker()
    try:
        for index, name in enumerate(names):
            report.record(name, UNFINISHED, "")
            outcome = worker.run(report.commands[name], deadline, functools.partial(report.record, name, UNFINISHED))
            if outcome == UNFINISHED and index == 0:  # or it would hold up every later run too
                outcome = f"FAILED: it took all the time; try --only {name} with more --seconds"
            report.record(name, outcome)
            print(f"{name}: {outcome}", flush=True)
            if time.monotonic() >= deadline:
                return
    finally:
        worker.stop()


def parse_arguments(names: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", type=Path, default=Path("cuda-report.md"), help="default: %(default)s")
    parser.add_argument("--seconds", type=int, default=BUDGET_SECONDS, help="for this run (default: %(default)s)")
    parser.add_argument("--only", nargs="+", choices=names, metavar="STEP", help=f"run anew, of: {', '.join(names)}")
    parser.add_argument("--rehearse", action="store_true", help="check this script on the CPU; it measures nothing")
    return parser.parse_args()


def main() -> int:
    has_nemo = importlib.util.find_spec("nemo") is not None
    possible = [step for step in steps(has_nemo) if has_nemo or not step.needs_nemo]
    args = parse_arguments([step.name for step in possible])
    deadline = time.monotonic() + args.seconds
    if args.output.suffix == ".json":
        raise InputError(f"-o {args.output} is the name that the report's state takes; end it in .md.")
    check_output(args.output)

    import torch

    from nemo_ext.cli.measuring.report import hardware

    if not args.rehearse and not torch.cuda.is_available():
        raise InputError("torch sees no CUDA device; run this on a GPU machine, or pass --rehearse.")
    heading = [
        "# Rehearsal, with no GPU" if args.rehearse else "# CUDA report",
        hardware("cpu" if args.rehearse else "cuda"),
        "Baseline: stock NeMo." if has_nemo else "Baseline: our plain-torch path, because NeMo is not installed.",
    ]
    commands = {step.name: step.rehearsal if args.rehearse else step.command for step in possible}
    report, wanted = Report(args.output, "\n\n".join(heading), commands), args.only or list(commands)
    run_steps(args.only or [name for name in wanted if not report.is_settled(name)], report, deadline)
    left = [name for name in wanted if not report.is_settled(name)]
    print(f"Wrote {args.output}." + (f" Run again, without --only, for {', '.join(left)}." if left else ""))
    return int(any(report.outcome(name).startswith("FAILED") for name in wanted))


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        serve()
        sys.exit()
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for ending in [signal.SIGINT, signal.SIGTERM] + ([] if is_under_nohup else [signal.SIGHUP]):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))  # so that the running step is ended too
    try:
        sys.exit(main())
    except InputError as error:
        print(f"cuda_report.py: {error}", file=sys.stderr)
        sys.exit(2)
