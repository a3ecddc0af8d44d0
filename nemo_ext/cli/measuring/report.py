"""Printing and saving measurements, always with the hardware they came from."""

import dataclasses
import json
import os
import platform
import re
import string
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from nemo_ext.cli.measuring.timing import Spread
from nemo_ext.files import atomic_output

Row = dict[str, Any]
_SCALES = {"s": 1, "ms": 1e3, "×": 1, "MiB": 2**-20, "GiB": 2**-30, "giga": 1e-9}


class Report:
    """Prints each result as it comes and saves it to `path`, so that a run that is cut short loses nothing.

    The file holds the `hardware`, the `results` by name, and the Markdown `tables` that were printed.
    """

    def __init__(self, path: Path | None, device: torch.device | str = "cpu") -> None:
        self._path, self._hardware = path, hardware(device)
        self._results: dict[str, Any] = {}
        self._paragraphs: list[str] = []
        print(f"{self._hardware}\n", flush=True)

    def say(self, text: str) -> None:
        print(f"{text}\n", flush=True)
        self._paragraphs.append(text)
        self._save()

    def sentence(self, name: str, template: str, row: Row) -> None:
        """A single result. `template` is a format string over `row`, as a column is."""
        self._results[name] = row
        self.say(_cell(template, row) or f"The result `{name}` cannot be measured here.")

    def table(self, name: str, columns: Mapping[str, str], rows: Iterable[Row]) -> None:
        """`columns` maps each heading to a format string over a row, such as `"{seconds[ours].median:ms}"`.

        A cell is blank if the row lacks one of its values, and a column of blanks is left out. The rows of an
        iterator also go to standard error, as they come.
        """
        results = self._results[name] = []
        lines = []
        for row in rows:
            results.append(row)
            lines.append({heading: _cell(template, row) for heading, template in columns.items()})
            if isinstance(rows, Iterator):
                so_far = "; ".join(f"{heading}: {cell}" for heading, cell in lines[-1].items() if cell)
                print(so_far, file=sys.stderr, flush=True)
                self._save()
        if filled := [heading for heading in columns if any(line[heading] for line in lines)]:
            self.say(table(filled, ([line[heading] for heading in filled] for line in lines)))

    def _save(self) -> None:
        if self._path:
            document = {"hardware": self._hardware, "tables": "\n\n".join(self._paragraphs), "results": self._results}
            with atomic_output(self._path) as partial:
                partial.write_text(json.dumps(document, indent=2, default=dataclasses.asdict) + "\n", encoding="utf-8")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table whose columns also line up in a terminal."""
    return tabulate(list(rows), header, tablefmt="github", disable_numparse=True)


def figure(value: Any, spec: str) -> str:
    """Like `format`, but `spec` may be a unit from `_SCALES`, and a `Spread` is shown with its quartiles."""
    if isinstance(value, Spread):
        median = figure(value.median, spec)
        if value.low is None:
            return median
        low, high = (figure(each, spec).removesuffix("×") for each in (value.low, value.high))
        return f"{median} ({low} to {high})"
    if spec not in _SCALES:
        return format(value, spec)
    scaled = value * _SCALES[spec]
    decimals = 2 if scaled < 10 else 1 if scaled < 100 else 0
    return f"{scaled:,.{decimals}f}" + ("×" if spec == "×" else "")


class _Figures(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if value is None:
            raise KeyError("not measured")
        return figure(value, format_spec)


def _cell(template: str, row: Row) -> str:
    try:
        return _Figures().vformat(template, (), row)
    except KeyError:
        return ""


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
