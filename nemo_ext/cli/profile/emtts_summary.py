"""What `nemo-ext profile` prints and draws for an EasyMagpieTTS recipe."""

from pathlib import Path

from nemo_ext.cli.measuring.report import figure, table
from nemo_ext.cli.measuring.timing import Spread
from nemo_ext.cli.profile.emtts_runs import LEAN, STOCK, Profile
from nemo_ext.cli.profile.results import Gain
from nemo_ext.ops.activation_budget import format_bytes
from nemo_ext.replacements import EMTTS_TARGET
from nemo_ext.tts.offload.auxiliary_models import CODEC


def describe(profile: Profile) -> str:
    timed = {"A training step": _seconds(profile, "step_seconds")}
    if profile.runs[STOCK][0].validation_seconds:
        timed["A validation batch" + ", with generation" * profile.generates] = _seconds(profile, "validation_seconds")
    rows = [
        (what, *(figure(Spread.of(seconds), "ms") for seconds in pair), Gain.of(*pair), Gain.of(*pair).verdict)
        for what, pair in timed.items()
    ]
    losses = zip(profile.runs[LEAN][-1].losses, profile.runs[STOCK][-1].losses, strict=True)
    difference = max(abs(ours - stock) / abs(stock) for ours, stock in losses)
    way_in = f"train {EMTTS_TARGET}" if profile.is_multi_turn else "put NEMO_EXT=1 before your training command"
    return "\n\n".join(
        [
            table(("ms", STOCK, LEAN, "Speed-up", "Verdict"), rows),
            f"The losses differ by at most {difference:.1e} of stock's.",
            _offloading(profile),
            f"For the lean steps and offloading, {way_in}.",
        ]
    )


def draw(profile: Profile, path: Path, name: str) -> None:
    from nemo_ext.cli.plots import plot_step_times

    pair = _seconds(profile, "step_seconds")
    phases = {
        label: {"training step": 1e3 * Spread.of(own).median} for label, own in zip((STOCK, LEAN), pair, strict=True)
    }
    plot_step_times(path, phases, ["", str(Gain.of(*pair))], f"The training time of {name}")


def _seconds(profile: Profile, field: str) -> list[list[float]]:
    """Stock's in each round, and the lean steps'."""
    return [[getattr(run, field) for run in profile.runs[name]] for name in (STOCK, LEAN)]


def _offloading(profile: Profile) -> str:
    freed = {
        name: size for name, size in profile.frozen_bytes.items() if name != CODEC or not profile.training_needs_codec
    }
    parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in freed.items()) or "nothing to move"
    lines = [f"Offloading gives back {format_bytes(sum(freed.values()))} of GPU memory during training ({parts})."]
    if profile.training_needs_codec:
        size = format_bytes(profile.frozen_bytes[CODEC])
        lines.append(f"These batches need the codec; `nemo-ext cache-codes` would free its {size} too.")
    if profile.device.type == "cpu":
        lines.append("This run is on the CPU, where nothing moves, so the time that it adds was not measured.")
    else:
        moves = figure(Spread.of([run.move_seconds for run in profile.runs[LEAN]]), "ms")
        lines.append(f"Its moves add {moves} ms to an epoch with one validation pass.")
    return " ".join(lines)
