"""What `nemo-ext profile` prints and draws for an EasyMagpieTTS recipe."""

from pathlib import Path

from nemo_ext.cli.measuring.report import table
from nemo_ext.cli.measuring.timing import Spread
from nemo_ext.cli.profile.emtts_runs import LEAN, STOCK, Profile
from nemo_ext.ops.activation_budget import format_bytes
from nemo_ext.replacements import EMTTS_TARGET
from nemo_ext.tts.auxiliary_models import CODEC


def describe(profile: Profile) -> str:
    stock, lean = profile.runs[STOCK], profile.runs[LEAN]
    timed = {"A training step": (stock.step_seconds, lean.step_seconds)}
    if stock.validation_seconds:
        name = "A validation batch" + ", with generation" * profile.generates
        timed[name] = stock.validation_seconds, lean.validation_seconds
    rows = [
        (what, *(Spread.of(seconds).format(" ms", 1000, 0) for seconds in pair), *_gain(*pair))
        for what, pair in timed.items()
    ]
    difference = max(abs(ours - theirs) / abs(theirs) for ours, theirs in zip(lean.losses, stock.losses, strict=True))
    way_in = f"train {EMTTS_TARGET}" if profile.is_multi_turn else "put NEMO_EXT=1 before your training command"
    return "\n\n".join(
        [
            table(("", STOCK, LEAN, "Speed-up", "Verdict"), rows),
            f"The losses differ by at most {difference:.1e} of stock's.",
            _offloading(profile),
            f"For the lean steps and offloading, {way_in}.",
        ]
    )


def draw(profile: Profile, path: Path, name: str) -> None:
    from nemo_ext.cli.plots import plot_step_times

    phases = {label: {"training step": 1e3 * Spread.of(run.step_seconds).median} for label, run in profile.runs.items()}
    gain, _ = _gain(profile.runs[STOCK].step_seconds, profile.runs[LEAN].step_seconds)
    plot_step_times(path, phases, ["", gain], f"The training time of {name}")


def _gain(stock: list[float], lean: list[float]) -> tuple[str, str]:
    gain = Spread.of_ratio(stock, lean)
    return gain.format("×"), "faster" if gain.low > 1 else "slower" if gain.high < 1 else "no clear difference"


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
        moves = Spread.of(profile.runs[LEAN].move_seconds).format(" ms", 1000, 0)
        lines.append(f"Its moves add {moves} to an epoch with one validation pass.")
    return " ".join(lines)
