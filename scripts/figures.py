#!/usr/bin/env python3
"""Write the tables and the chart of docs/benchmarks.md from the results in docs/figures/."""

import argparse
import json
import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

from nemo_ext.files import atomic_output

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGE = DOCS / "benchmarks.md"
_BLOCK = re.compile(r"(<!-- figures/(\S+) -->\n).*?(<!-- end -->)", re.S)


def saved(name: str) -> dict:
    return json.loads((DOCS / "figures" / name).read_text(encoding="utf-8"))


def filled_page() -> str:
    """A block names its hardware only if that differs from the first block's."""
    page = PAGE.read_text(encoding="utf-8")
    first = _BLOCK.findall(page)[0][1]

    def fill(block: re.Match) -> str:
        figures = saved(block[2])
        is_repeated = block[2] != first and figures["hardware"] == saved(first)["hardware"]
        hardware = "" if is_repeated else f"<sub>{figures['hardware']}</sub>\n"
        return f"{block[1]}{figures['tables'].strip()}\n\n{hardware}{block[3]}"

    return _BLOCK.sub(fill, page)


def draw_jobs(path: Path) -> None:
    jobs = saved("job.json")["results"]["jobs"]
    names = [f"{job['job']}\n{job['padding']:.0%} padding" for job in jobs]
    speed_ups = [job["speed_up"]["ours"]["median"] for job in jobs]
    memory_shares = [job["peak_share"]["ours"] for job in jobs]
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = (
        ("Speed (stock = 1)", speed_ups, "{:.2f}×"),
        ("Peak activation memory (stock = 1)", memory_shares, "{:.2f}"),
    )
    for axis, (title, values, label) in zip(figure.subplots(ncols=2, sharey=True), panels, strict=True):
        axis.bar_label(axis.barh(names, values, height=0.6), fmt=label, padding=4)
        axis.axvline(1, color="0.3", linestyle="--", linewidth=1)
        axis.set_title(title, loc="left")
        axis.set_xlim(0, 1.15 * max(1, *values))
        axis.spines[["top", "right"]].set_visible(False)
    axis.invert_yaxis()
    with atomic_output(path) as partial:
        figure.savefig(partial, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the page is out of date")
    page = filled_page()
    if parser.parse_args().check:
        sys.exit(
            0 if page == PAGE.read_text(encoding="utf-8") else f"{PAGE.name} is out of date; run scripts/figures.py."
        )
    with atomic_output(PAGE) as partial:
        partial.write_text(page, encoding="utf-8")
    draw_jobs(DOCS / "jobs.png")
