"""A profile as a table, a chart and a verdict on each feature."""

from pathlib import Path

from nemo_ext.cli.measuring.memory import format_peak
from nemo_ext.cli.measuring.report import table
from nemo_ext.cli.plots import plot_step_times
from nemo_ext.cli.profile.results import BUCKETING, STOCK, UNCLEAR, Profile, acts_on

_OTHER_BATCHES = "* Its batches differ, so its times are for as much audio as a step of the others holds."


def label(name: str) -> str:
    return name if name == STOCK else f"+ {name}{'*' * (name == BUCKETING)}"


def phase_table(profile: Profile) -> str:
    names, setups = list(profile.setups), profile.setups.values()
    rows = [
        *([phase, *(f"{profile.milliseconds(name, phase):.1f}" for name in names)] for phase in profile.phases),
        ["whole step", *(f"{profile.milliseconds(name):.1f}" for name in names)],
        ["speed over previous", "", *(f"{profile.gain(name, profile.before(name)).ratio:.2f}×" for name in names[1:])],
        ["speed over stock", "", *(f"{profile.gain(name, STOCK).ratio:.2f}×" for name in names[1:])],
        ["padding", *(f"{each.padding_share:.0%}" for each in setups)],
    ]
    if profile.setups[STOCK].kept_bytes is not None:
        rows.append(["kept for backward", *(format_peak(each.kept_bytes) for each in setups)])
    rows.append(["peak extra memory", *(format_peak(each.peak_bytes) for each in setups)])
    return table(["ms a step", *map(label, names)], rows) + (f"\n{_OTHER_BATCHES}" if BUCKETING in names else "")


def draw(profile: Profile, path: Path, title: str) -> None:
    setups = profile.setups
    phases = {label(name): {phase: profile.milliseconds(name, phase) for phase in profile.phases} for name in setups}
    notes = ["" if name == STOCK else str(profile.gain(name, STOCK)) for name in setups]
    for_backward = setups[STOCK].kept_bytes is not None
    sizes = [(each.kept_bytes if for_backward else each.peak_bytes) or 0 for each in setups.values()]
    remarks = [_OTHER_BATCHES] * (BUCKETING in setups)
    remarks += ["On a CPU, stock's transducer loss is free of charge here."] * profile.stock_loss_is_free
    memory = f"MiB {'kept for backward' if for_backward else 'at the peak'}", [size / 2**20 for size in sizes]
    plot_step_times(path, phases, notes, title, memory=memory, unit="\n".join(["Milliseconds a step", *remarks]))


def verdicts(profile: Profile) -> list[str]:
    lines = []
    for name in list(profile.setups)[1:]:
        before = profile.before(name)
        gain = profile.gain(name, before)
        line = f"{name} {profile.verdict(name)}: {gain} as fast"
        if phases := acts_on(name):
            old, new = (profile.milliseconds(each, *phases) for each in (before, name))
            line += f"; {' with '.join(phases)} went from {old:.1f} to {new:.1f} ms"
        if profile.verdict(name) != gain.verdict:
            line += ", so the change lay elsewhere"
        lines.append(line + ".")
    return lines + [f"{name} was not tried: {reason}." for name, reason in profile.not_tried.items()]


def overall(profile: Profile) -> str:
    """The gain of all that `NEMO_EXT=1` turns on. It has no verdict, which could contradict those of the features."""
    last = [name for name in profile.setups if name != BUCKETING][-1]
    if last == STOCK:
        return "Nothing that NEMO_EXT=1 turns on fits this job."
    gain = profile.gain(last, STOCK)
    device = "CPU" if profile.device.type == "cpu" else "GPU"
    baseline = "stock with its transducer loss free" if profile.stock_loss_is_free else "stock"
    text = f"On this {device}, NEMO_EXT=1 ran {gain} as fast as {baseline}"
    kept, stocks = (profile.setups[name].kept_bytes for name in (last, STOCK))
    text += f", keeping {kept / stocks:.0%} as much for backward." if kept and stocks else "."
    if len(profile.setups[STOCK].passes) == 1:
        text += " One round cannot tell a gain from noise; use --rounds 3."
    elif gain.verdict == UNCLEAR:
        text += " More --rounds or --steps would narrow that."
    return text
