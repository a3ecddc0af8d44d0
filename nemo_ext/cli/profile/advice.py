"""What to paste after a profile: the switch, or the same as overrides."""

import shlex
import textwrap
from typing import Any

from nemo_ext.cli.formats.recipes import as_override
from nemo_ext.cli.profile.results import BUCKETING, HELPS, IS_SLOWER, PREFETCH, Profile
from nemo_ext.cli.profile.step_clock import OPTIMIZER, TRAINING_PHASES
from nemo_ext.config_files import to_yaml
from nemo_ext.replacements import BY_FEATURE, PREFIX

_CALLBACKS = {PREFETCH: "Prefetch", BUCKETING: "LengthBucketing"}


def chosen_features(profile: Profile) -> dict[str, bool]:
    """What the switch turns on stays on unless it was clearly slower. Bucketing must be clearly faster."""
    chosen = {}
    for name in list(profile.setups)[1:]:
        verdict = profile.verdict(name)
        # Where stock's loss was left out, the joint stays on: it may still beat stock with that loss.
        excused = name == "joint" and profile.stock_loss_is_free
        chosen[name] = verdict == HELPS if name == BUCKETING else excused or verdict != IS_SLOWER
    return chosen


def advice(profile: Profile, *, loads_its_model: bool, recipe: Any) -> str:
    """`recipe` is a plain dict with its interpolations unresolved, since an override restates parts of it."""
    chosen = chosen_features(profile)
    # Only what differs from the switch's defaults is named. Bucketing alone is off by default.
    words = [f"{'+' if is_on else '-'}{name}" for name, is_on in chosen.items() if is_on == (name == BUCKETING)]
    lines = []
    if chosen.get(BUCKETING):
        lines.append("Bucketing changes which utterances share a step, so compare held-out loss before a long run.")
    lines += ["Put this before your command:", "", f"  NEMO_EXT={','.join(words) or 1}"]
    if profile.phases != TRAINING_PHASES:  # a script that transcribes has no recipe to override
        return "\n".join(lines)

    callbacks: list[dict[str, Any]] = [
        {"_target_": PREFIX + kind} for name, kind in _CALLBACKS.items() if chosen.get(name)
    ]
    if loads_its_model or chosen.get(OPTIMIZER):
        # Modules that come from a file have no section in the recipe, and the fused update has no `_target_`.
        overrides = []
        callbacks = [{"_target_": PREFIX + "Accelerate", **{word[1:]: word[0] == "+" for word in words}}]
    else:
        overrides = [_module_override(name, recipe["model"]) for name in BY_FEATURE if chosen.get(name)]
    own = (recipe.get("trainer") or {}).get("callbacks") or []
    if added := [each for each in callbacks if each["_target_"] not in repr(own)]:
        # An override replaces the whole list.
        whole_list = as_override([*own, *added]) if isinstance(own, list) else None
        overrides += [f"++trainer.callbacks={whole_list}"] if whole_list else []
    if overrides:
        lines += ["", "Or, as overrides:", "", "  " + " \\\n  ".join(map(shlex.quote, overrides))]
    if added and not whole_list:
        lines += [
            "",
            "Hydra cannot restate your trainer.callbacks, so with overrides add these to that list yourself:",
            "",
        ]
        lines.append(textwrap.indent(to_yaml(added), "  ").rstrip())
    return "\n".join(lines)


def _module_override(feature: str, model: Any) -> str:
    row = BY_FEATURE[feature]
    uses_cls = isinstance(options := model.get(row.config_key), dict) and "cls" in options  # as older recipes do
    return f"model.{row.config_key}.{'cls' if uses_cls else '_target_'}={row.target}"
