"""Printing and saving measurements, always with the hardware they came from."""

import dataclasses
import json
import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from nemo_ext.files import atomic_output


def hardware(device: torch.device | str = "cpu") -> str:
    """One line that names the machine and the library versions."""
    parts = [f"{_processor()}, {torch.get_num_threads()} of {os.cpu_count()} threads"]
    if torch.device(device).type == "cuda":
        parts.insert(0, torch.cuda.get_device_name(device))
    for package in ("torch", "nemo_toolkit", "numba", "triton"):
        try:
            parts.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            continue
    return "; ".join(parts)


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{found[1] if found else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table whose columns also line up in a terminal."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |" for row in cells
    )


def write_json(path: str | Path, results: Any, device: torch.device | str = "cpu", *, tables: str = "") -> None:
    """Save `results`, which may hold dataclasses, with the hardware line and the Markdown `tables` that show them."""
    with atomic_output(path) as partial:
        document = {"hardware": hardware(device), "tables": tables, "results": results}
        partial.write_text(json.dumps(document, indent=2, default=dataclasses.asdict) + "\n", encoding="utf-8")
