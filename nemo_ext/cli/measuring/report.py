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
# The columns for what `compare`, `compare_peaks` and `summarize_bytes` return.
COMPARISON = {
    "ms": "{seconds:ms}",
    "Speed-up": "{speed_up[ours]:×}",
    "Kept, MiB": "{kept_bytes:MiB} ({kept_share[ours]:#.2g})",
    "Peak, MiB": "{peak_bytes:MiB} ({peak_share[ours]:#.2g})",
}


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
        """Print and save a paragraph."""
        print(f"{text}\n", flush=True)
        self._paragraphs.append(text)
        self._save()

    def sentence(self, name: str, template: str, row: Row) -> None:
        """A single result. `template` is a format string over `row`, as a column is."""
        self._results[name] = row
        self.say(fill(template, row) or f"The result `{name}` cannot be measured here.")

    def table(self, name: str, columns: Mapping[str, str], rows: Iterable[Row]) -> None:
        """Print and save a `filled_table`. The rows of an iterator also go to standard error, as they come."""
        results = self._results[name] = []
        for row in rows:
            results.append(row)
            if isinstance(rows, Iterator):
                cells = {heading: fill(template, row) for heading, template in columns.items()}
                print("; ".join(f"{heading}: {cell}" for heading, cell in cells.items() if cell), file=sys.stderr)
                self._save()
        if results:
            self.say(filled_table(columns, results))

    def _save(self) -> None:
        if self._path:
            document = {"hardware": self._hardware, "tables": "\n\n".join(self._paragraphs), "results": self._results}
            with atomic_output(self._path) as partial:
                partial.write_text(json.dumps(document, indent=2, default=dataclasses.asdict) + "\n", encoding="utf-8")


def filled_table(columns: Mapping[str, str], rows: Sequence[Row]) -> str:
    """`columns` maps each heading to a format string over a row, such as `"{speed_up[ours]:×}"`.

    A cell is blank if the row lacks one of its values, and a column of blanks is left out.
    """
    cells = {heading: [fill(template, row) for row in rows] for heading, template in columns.items()}
    cells = {heading: column for heading, column in cells.items() if any(column)}
    return table(list(cells), zip(*cells.values(), strict=True))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table whose columns also line up in a terminal."""
    return tabulate(list(rows), header, tablefmt="github", disable_numparse=True)


def figure(value: Any, spec: str) -> str:
    """Like `format`, but `spec` may also be a unit from `_SCALES`.

    A `Spread` is shown with its quartiles. A mapping of contenders is shown as "stock → ours", without quartiles.
    """
    if value is None:
        raise KeyError("not measured")
    if isinstance(value, Mapping):
        pair = [value["stock"], value["ours"]] if "stock" in value else [value["ours"]]
        return " → ".join(figure(each.median if isinstance(each, Spread) else each, spec) for each in pair)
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


class _Formatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        return figure(value, format_spec)


def fill(template: str, row: Row) -> str:
    """`template.format(**row)`, with each value written by `figure`. It is empty if one of them was not measured."""
    try:
        return _Formatter().vformat(template, (), row)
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
