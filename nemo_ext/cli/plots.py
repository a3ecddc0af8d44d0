"""The pictures that `preview` and `profile` draw."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from nemo_ext.errors import InputError
from nemo_ext.files import atomic_output, check_output

_FORMATS = (".png", ".svg", ".pdf")


def check_picture_path(path: Path, keeping: Iterable[Path] = ()) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"cannot draw into {path}; end its name with one of {', '.join(_FORMATS)}.")
    check_output(path, keeping)


def plot_features(
    path: Path,
    panels: Mapping[str, np.ndarray],
    *,
    title: str,
    seconds: tuple[float, float],
    hertz: np.ndarray,
    unit: str,
) -> None:
    """One `[mels, frames]` panel above another, on one colour scale. `hertz` is each filter's centre."""
    figure = Figure(figsize=(10, 1 + 2.4 * len(panels)), layout="constrained")
    axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    low, high = np.percentile(next(iter(panels.values())), [0.5, 99.9])
    ticks = [tick for tick in (250, 500, 1000, 2000, 4000, 8000, 16000) if hertz[0] <= tick <= hertz[-1]]
    for axis, (name, features) in zip(axes, panels.items(), strict=True):
        extent = (*seconds, -0.5, len(features) - 0.5)
        image = axis.imshow(features, "magma", aspect="auto", origin="lower", extent=extent, vmin=low, vmax=high)
        axis.set_yticks(np.interp(ticks, hertz, np.arange(len(hertz))), [str(tick) for tick in ticks])
        axis.set_ylabel("Frequency (Hz, mel scale)")
        axis.set_title(name, loc="left")
    axes[-1].set_xlabel("Time (s)")
    figure.colorbar(image, ax=axes, label=unit, pad=0.01)
    _save(figure, title, path)


def plot_step_times(
    path: Path,
    phases: Mapping[str, Mapping[str, float]],
    notes: Sequence[str],
    title: str,
    *,
    memory: tuple[str, Sequence[float]] | None = None,
    unit: str = "Milliseconds for each second of audio trained on",
) -> None:
    """A stacked bar of milliseconds for each run, with its note at the end. `memory` is a label and a size for each."""
    figure = Figure(figsize=(11, 2.2 + 0.5 * len(phases)), layout="constrained")
    widths = [3, 1] if memory else [1]
    axes = figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)[0]
    ends = np.zeros(len(phases))
    for phase in next(iter(phases.values())):
        times = np.array([each[phase] for each in phases.values()])
        bars = axes[0].barh(list(phases), times, left=ends, height=0.6, label=phase)
        ends += times
    axes[0].bar_label(bars, list(notes), padding=6)
    axes[0].set(xlabel=unit, xlim=(0, 1.3 * ends.max()))
    axes[0].invert_yaxis()
    if memory:
        label, sizes = memory
        axes[1].bar_label(axes[1].barh(list(phases), sizes, height=0.6, color="slategray"), fmt="{:,.0f}", padding=4)
        axes[1].set(xlabel=label, xlim=(0, 1.3 * max(*sizes, 1)))
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=9, frameon=False, columnspacing=1.2, handlelength=1)
    _save(figure, title, path)


def _save(figure: Figure, title: str, path: Path) -> None:
    # A file name is not mathtext, and may hold bytes that are no characters.
    figure.suptitle(title.encode(errors="replace").decode(), parse_math=False)
    with atomic_output(path) as partial:
        figure.savefig(partial, dpi=100)
