"""A profile in words: the table, a verdict on each feature, and the overrides to paste."""

import itertools
import shlex

from nemo_ext.measuring.memory import format_peak
from nemo_ext.measuring.report import table
from nemo_ext.replacements import PREFIX, Replacement
from nemo_ext.tools.profile.measure import BUCKETING, FRONT_END, PREFETCH, STOCK, Profile, SetupTimings
from nemo_ext.tools.profile.step_clock import PHASES

_RAW_BOUND = 2e-3
_WORTHWHILE = 0.01
# The phases in which a feature saves time. Judged on those alone, a small saving is not lost in the model's noise.
_ACTS_ON = {FRONT_END: ("front end", "augmentation"), BUCKETING: PHASES, PREFETCH: PHASES}


def phase_table(profile: Profile) -> str:
    runs = profile.runs.values()

    def milliseconds(run: SetupTimings, *phases: str) -> str:
        return f"{1e3 * run.seconds(*phases) / run.total('steps'):.1f}"

    rows = [
        *([phase, *(milliseconds(run, phase) for run in runs)] for phase in PHASES),
        ["whole step", *(milliseconds(run, *PHASES) for run in runs)],
        ["padding", *(f"{run.padding_share:.0%}" for run in runs)],
        ["peak extra memory", *(format_peak(run.peak_bytes) for run in runs)],
        ["gain (quartiles)", "", *(run.gain_over(profile.runs[STOCK]).format("×") for run in list(runs)[1:])],
    ]
    return table(["ms a step", *profile.runs], rows)


def parity(profile: Profile) -> str:
    differences = profile.feature_differences
    figures = ", ".join(f"{difference:.1e} {name}" for name, difference in reversed(differences.items()))
    text = f"Largest feature difference from stock, on one batch without dither: {figures}."
    if differences.get("normalized", 0) > _RAW_BOUND >= differences["raw"]:
        text += "\nNormalizing magnifies stock's rounding in bands that barely vary, as in upsampled telephone speech."
    return text


def savings(before: SetupTimings, after: SetupTimings, feature: str) -> list[float]:
    """The share of `before`'s time that the feature saved in each round."""
    return [
        sum(
            old.seconds[phase] / old.real_samples - new.seconds[phase] / new.real_samples for phase in _ACTS_ON[feature]
        )
        / old.cost
        for old, new in zip(before.passes, after.passes, strict=True)
    ]


def verdicts(profile: Profile) -> dict[str, tuple[bool, str]]:
    """Whether each feature helps, which takes a saving of 1% or more in every round, and a sentence that says so."""
    result = {}
    for (_, before), (feature, after) in itertools.pairwise(profile.runs.items()):
        shares = savings(before, after, feature)
        helps, amount = min(shares) >= _WORTHWHILE, f"{min(shares):.1%} to {max(shares):.1%} of a step"
        result[feature] = helps, f"helps: it saved {amount}" if helps else f"would not clearly help: it saved {amount}"
    return result | {feature: (False, f"would not help: {reason}") for feature, reason in profile.not_tried.items()}


def advice(profile: Profile, *, loads_its_model: bool, swapped: list[Replacement], kept_callbacks: list[str]) -> str:
    """`kept_callbacks` are the recipe's own, in override syntax, since an override replaces the whole list."""
    judged = verdicts(profile)
    lines = [f"{feature.removeprefix('+ ')} {sentence}." for feature, (_, sentence) in judged.items()]
    if judged[BUCKETING][0]:
        lines.append("Bucketing changes which utterances share a step, so compare held-out loss before a long run.")
    names = {FRONT_END: "FastFrontEnd"} if loads_its_model else {}
    names |= {BUCKETING: "LengthBucketing", PREFETCH: "Prefetch"}
    targets = [PREFIX + name for feature, name in names.items() if judged[feature][0]]
    added = [f"{{_target_:{target}}}" for target in targets if not any(target in kept for kept in kept_callbacks)]
    overrides = []
    if judged[FRONT_END][0] and not loads_its_model:
        overrides += [f"model.{each.config_key}._target_={each.target}" for each in swapped]
    if added:
        overrides.append(shlex.quote(f"++trainer.callbacks=[{','.join(kept_callbacks + added)}]"))
    ending = "Overrides to paste:\n\n  " + " \\\n  ".join(overrides) if overrides else "There is no override to add."
    return "\n".join([*lines, "", ending])
