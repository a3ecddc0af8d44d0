#!/usr/bin/env python3
"""Write the tables and the chart of docs/benchmarks.md from the results in docs/figures/.

A block of the page names its files, as in `<!-- figures/job.json -->`, and ends at `<!-- end -->`. It gets what the
benchmark printed, or a summary if its first file is in `SUMMARIES`. The block `<!-- hardware -->` names the machines.
"""

import argparse
import collections
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from nemo_ext.cli.measuring.report import COMPARISON, Row, fill, filled_table
from nemo_ext.cli.measuring.timing import Spread
from nemo_ext.files import atomic_output

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGE = DOCS / "benchmarks.md"
_BLOCK = re.compile(r"<!-- (figures/.*?|hardware) -->\n.*?<!-- end -->", re.S)


class Saved(NamedTuple):
    """What a benchmark's `--json` holds."""

    hardware: str
    tables: str
    results: dict[str, Any]

    @classmethod
    def read(cls, name: str) -> "Saved":
        def with_spreads(fields: dict[str, Any]) -> Any:
            return Spread(**fields) if fields.keys() == {"low", "median", "high"} else fields

        return cls(**json.loads((DOCS / name).read_text(encoding="utf-8"), object_hook=with_spreads))

    @property
    def sentences(self) -> list[str]:
        """The paragraphs that are not tables. The first says what was run."""
        return [paragraph for paragraph in self.tables.split("\n\n") if not paragraph.startswith("|")]

    @property
    def model(self) -> str:
        return re.findall(r"`.*?`", self.tables)[0]


def narrowed(name: str, columns: dict[str, str], run: Saved) -> list[str]:
    """A benchmark's sentences, and its table `name` with these columns."""
    return [" ".join(run.sentences), filled_table(columns, run.results[name])]


def encoder(run: Saved, peers: Saved, counts: Saved, scaling: Saved) -> list[str]:
    timing_columns = {
        "Work": "{work}, {batch}",
        "Seconds": "{seconds:s}",
        "Speed-up": "{speed_up[ours]:×}",
        "Our matrix products alone": "{speed_up[limit].median:×}",
    }
    peer_columns = {
        "Training": "{batch}",
        "Ours": "{speed_up[ours].median:×}",
        "With `recompute`": "{speed_up[recompute].median:×}",
        "Stock with `use_pytorch_sdpa`": "{speed_up[sdpa].median:×}",
        "Stock with `torch.compile`": "{speed_up[compile].median:×}",
    }
    count_columns = {
        "Batch": "{batch}",
        "GFLOP": "{flops:giga}",
        "Kept, MiB": COMPARISON["Kept, MiB"],
        "With `recompute`": "{flops[recompute]:giga} GFLOP, {kept_bytes[recompute]:MiB} MiB",
    }
    return [
        *narrowed("timings", timing_columns, run),
        *narrowed("timings", peer_columns, peers),
        *narrowed("counts", count_columns, counts),
        scaling.tables,
    ]


def adapters(*runs: Saved) -> list[str]:
    columns = {
        "Model": "{model}",
        "Ragged": "{timings[0][speed_up][ours]:×}",
        "Full": "{timings[1][speed_up][ours]:×}",
        "Kept: ragged, full": "{counts[0][kept_share][ours]:.2f}, {counts[1][kept_share][ours]:.2f}",
        "Modelled H100: device": "{h100[0][speed_up]:×}, {h100[1][speed_up]:×}, {h100[2][speed_up]:×}",
        "Modelled host": "{h100[0][share][host_seconds]:.2f}",
    }
    caption = runs[0].sentences[0].removeprefix(f"{runs[0].model}, ")
    return [caption, filled_table(columns, [{"model": run.model} | run.results for run in runs])]


def h100(*runs: Saved) -> list[str]:
    """The host's time and the launches do not depend on the batch, so they stand once, after the caption."""
    host = (
        " The host takes {stock[host_seconds]:ms} → {ours[host_seconds]:ms} ms ({share[host_seconds]:.2f}), for "
        "{stock[launches]:.0f} → {ours[launches]:.0f} launches ({share[launches]:.2f})."
    )
    columns = {
        "Batch": "{model}, {batch}",
        "Device, ms": "{stock[device_seconds]:ms} → {ours[device_seconds]:ms}",
        "Speed-up": "{speed_up:×}",
        "Kept, GiB": "{stock[bytes_kept]:GiB} → {ours[bytes_kept]:GiB} ({share[bytes_kept]:.2f})",
        "Attention, GFLOP": "{attention_flops:giga}",
    }
    rows = [{"model": run.model} | row for run in runs for row in run.results["h100"]]
    return [*(run.sentences[-1] + fill(host, run.results["h100"][0]) for run in runs), filled_table(columns, rows)]


def step(run: Saved) -> list[str]:
    columns = {
        "Part": "{part}",
        "Our device, ms": "{ours[device_seconds]:ms}",
        "Speed-up": "{speed_up:×}",
        "Host, of stock's": "{share[host_seconds]:.2f}",
        "Launches": "{stock[launches]:.0f} → {ours[launches]:.0f}",
        "Syncs": "{stock[host_syncs]:.0f} → {ours[host_syncs]:.0f}",
    }
    host = fill("The host's whole step takes {ours[host_seconds]:ms} ms with ours.", run.results["parts"][-1])
    return [*narrowed("parts", columns, run), host]


def joint(run: Saved) -> list[str]:
    columns = {
        "Work": "{work}",
        "Ours, ms": "{seconds[ours].median:ms}",
        "Speed-up": "{time_ratio[stock]:×}",
        "Over three dense products": "{time_ratio[products]:×}",
        "Kept, MiB": "{kept_bytes:MiB}",
        "Cells in backward": "{share_of_cells:.0%}",
    }
    peer = "Over stock's joint with transformers' loss ({work}), the speed-up is {time_ratio[peer]:×}."
    return [*narrowed("timings", columns, run), *(fill(peer, row) for row in run.results["timings"])]


def kernels(run: Saved) -> list[str]:
    """The speed-ups over other peers than stock go in the row of the same work."""
    works: dict[str, Row] = {}
    for row in run.results["timings"]:
        first = works.setdefault(row["work"], row | {"others": []})
        if row["peer"] != first["peer"]:
            first["others"].append(fill("{speed_up[ours].median:×} over {peer}", row))
    gain = "{speed_up[ours].median:×}"
    rows = [row | {"gain": "; ".join([fill(gain, row), *row["others"]])} for row in works.values()]
    timings = filled_table({"Work": "{work}", "Ours, ms": "{seconds[ours].median:ms}", "Speed-up": "{gain}"}, rows)
    counts = {
        "Counted for a GPU": "{work}",
        "Launches": "{stock[launches]} → {ours[launches]}",
        "Written, MiB": "{stock[bytes_written]:MiB} → {ours[bytes_written]:MiB}",
        "Syncs": "{stock[host_syncs]} → {ours[host_syncs]}",
    }
    with_stocks_options = run.results["counts"][:3]
    return [" ".join(run.sentences), timings, filled_table(counts, with_stocks_options)]


def parity(*runs: Saved) -> list[str]:
    """One row for all the preprocessor settings that got the same kind of audio."""
    groups = collections.defaultdict(list)
    for run in runs:
        for row in run.results["agreements"]:
            groups[f"{run.sentences[0].removesuffix('.')}, {row['audio']}"].append(row)
    rows = [
        {
            "speech": speech,
            "over": max(row["cells_over_bound"] / row["cells"] for row in group),
            "worst": max(row["worst_share_of_bound"] for row in group),
            "rms": max(row["rms_share"] or 0 for row in group),
        }
        for speech, group in groups.items()
    ]
    columns = {
        "Speech": "{speech}",
        "Cells over the bound": "{over:.3%}",
        "Largest error, of its bound": "{worst:.2f}",
        "RMS error, of stock's": "{rms:.2f}",
    }
    return [filled_table(columns, rows), *dict.fromkeys(line for run in runs for line in run.sentences[1:])]


def offload(run: Saved) -> list[str]:
    rows = run.results["stand_ins"]
    freed = "; ".join(fill("{bytes_saved:MiB} MiB for {models}", row) for row in rows)
    copied_back = sum(row["bytes_copied_back"] for row in rows)
    return [" ".join([f"Offloading frees {freed}. It copies {copied_back} bytes back.", *run.sentences])]


def prefetch(run: Saved) -> list[str]:
    columns = {
        "Hand-over and step": "{hand_over}, {step}",
        "Step alone, ms": "{seconds[alone].median:ms}",
        "With the loader, ms": "{seconds:ms}",
        "Wait hidden": "{hidden:.0%}",
    }
    return narrowed("timings", columns, run)


SUMMARIES: dict[str, Callable[..., list[str]]] = {
    "figures/encoder.json": encoder,
    "figures/encoder-lora.json": adapters,
    "figures/encoder-h100.json": h100,
    "figures/step.json": step,
    "figures/transducer.json": joint,
    "figures/kernels.json": kernels,
    "figures/parity-read.json": parity,
    "figures/offload.json": offload,
    "figures/prefetch.json": prefetch,
}


def hardware() -> list[str]:
    """The commonest machine, and then how each other one differs from it."""
    names = collections.defaultdict(list)
    for path in sorted((DOCS / "figures").glob("*.json")):
        names[Saved.read(f"figures/{path.name}").hardware].append(f"`{path.stem}`")
    usual, *others = sorted(names, key=lambda machine: -len(names[machine]))
    lines = [f"Hardware: {usual}."]
    for machine in others:
        differences = "; ".join(part for part in machine.split("; ") if part not in usual.split("; "))
        lines.append(f"For {', '.join(names[machine])}: {differences or machine}.")
    return [" ".join(lines)]


def filled_block(block: re.Match) -> str:
    names = block[1].split()
    if names == ["hardware"]:
        paragraphs = hardware()
    elif summary := SUMMARIES.get(names[0]):
        paragraphs = summary(*map(Saved.read, names))
    else:
        paragraphs = [Saved.read(name).tables.strip() for name in names]
    return f"<!-- {block[1]} -->\n" + "\n\n".join(filter(None, paragraphs)) + "\n\n<!-- end -->"


def draw_jobs(path: Path) -> None:
    jobs = Saved.read("figures/job.json").results["jobs"]
    names = [f"{job['job']}\n{job['padding']:.0%} padding" for job in jobs]
    speed_ups = [job["speed_up"]["ours"].median for job in jobs]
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the page is out of date")
    is_check, old = parser.parse_args().check, PAGE.read_text(encoding="utf-8")
    page = _BLOCK.sub(filled_block, old)
    if is_check:
        sys.exit(0 if page == old else f"{PAGE.name} is out of date; run scripts/figures.py.")
    with atomic_output(PAGE) as partial:
        partial.write_text(page, encoding="utf-8")
    draw_jobs(DOCS / "jobs.png")
