"""Translating a model config between stock NeMo's classes and ours, without importing either."""

import copy
import reprlib
import warnings
from collections.abc import Collection, Iterator
from typing import Any

from nemo_ext.cli.convert import emtts, spelling
from nemo_ext.errors import InputError
from nemo_ext.replacements import ALL, PREFIX, REPLACEMENTS, replacement_for, replacements_named

_ENCODER_WITH_ADAPTERS = "nemo.collections.asr.modules.conformer_encoder.ConformerEncoderAdapter"
_BRIEF = reprlib.Repr()
_BRIEF.maxlist = 2  # of fixed statistics


def to_fast(config: dict[str, Any], *, modules: Collection[str] | None = None) -> dict[str, Any]:
    """`modules` are features or `all`; by default, the front end and SpecAugment."""
    wanted = [each for each in REPLACEMENTS if each.by_default] if modules is None else replacements_named(modules)
    missing = set(modules or ()) - {ALL}
    config = copy.deepcopy(config)
    emtts.to_fast(config)
    for _, node, key in _modules(config):
        replacement = replacement_for(node[key])
        if replacement is not None and replacement in wanted:
            node[key] = replacement.target
            missing.discard(replacement.feature)
    if missing:
        raise InputError(
            f"this model has no stock {' or '.join(sorted(missing))} to convert; leave it out of --modules."
        )
    return config


def to_stock(config: dict[str, Any], *, strict: bool = True, drop_augmentation: bool = False) -> dict[str, Any]:
    """Refuse by name what stock cannot reproduce.

    Args:
        strict: if False, drop all of that instead, for use as a baseline.
        drop_augmentation: drop the part of it that only training uses.
    """
    config = copy.deepcopy(config)
    emtts.to_stock(config)
    refused: list[str] = []
    droppable: list[str] = []
    bins = spelling.bins_of(_options(config.get("preprocessor")))
    for path, node, key in _modules(config):
        # A NeMo without an allow-list also takes our classes by their Python names.
        target = PREFIX + node[key].rpartition(".")[2] if node[key].startswith("nemo_ext.") else node[key]
        replacement, is_ours = replacement_for(target), target.startswith(PREFIX)
        if replacement is not None:
            # Under the switch a section that names stock's class may hold values that only we accept, too.
            options = _options(node)
            for name in spelling.respell(replacement.feature, options, bins=bins, is_ours=is_ours):
                is_for_training = spelling.only_training_uses(replacement.feature, name)
                (droppable if is_for_training else refused).append(f"{path}{name}={_BRIEF.repr(options.pop(name))}")
            for name in replacement.speed_options:
                options.pop(name, None)
            if is_ours:
                # Our encoder takes adapters, and in stock only a subclass does.
                has_adapters = replacement.feature == "encoder" and "adapters" in config
                node[key] = _ENCODER_WITH_ADAPTERS if has_adapters else replacement.stock_targets[0]
        elif is_ours:
            refused.append(f"{path}{key}={node[key]}")
    if strict and refused:
        raise InputError(
            f"stock NeMo cannot reproduce {', '.join(refused)}; change that in the model and save it again."
        )
    if strict and droppable:
        if not drop_augmentation:
            raise InputError(
                f"stock NeMo cannot reproduce {', '.join(droppable)}. Only training uses that, so "
                "--drop-augmentation gives a model with the same transcripts."
            )
        warnings.warn(f"Dropped {', '.join(droppable)}.", stacklevel=2)
    return config


def _options(node: Any) -> dict[str, Any]:
    """Old checkpoints keep them under `params`."""
    if not isinstance(node, dict):
        return {}
    return node["params"] if isinstance(node.get("params"), dict) else node


def _modules(node: Any, path: str = "") -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each mapping that names a class, with its dotted path and the naming key. Old checkpoints use `cls`."""
    if isinstance(node, dict):
        for key in ("_target_", "target", "cls"):
            if isinstance(node.get(key), str):
                yield path, node, key
    for name, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield from _modules(child, f"{path}{name}.")
