"""Translating a model config between stock NeMo's classes and ours, without importing either."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

from nemo_ext.collection import PREFIX
from nemo_ext.errors import InputError
from nemo_ext.targets import FUSED_PREPROCESSOR, STOCK_TARGETS, fast_target
from nemo_ext.tts import conversion as emtts

_ONLY_FOR_SPEED = ("backend", "inplace")
# Our augmentation options, each with the value at which it does nothing.
_OFF = {"sampling": "stock", "max_masked_share": None, "time_mask_rate": None, "probability": 1, "time_warp": 0}


def to_fast(config: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    emtts.to_fast(config)
    for _, node, key in _modules(config):
        node[key] = fast_target(node[key])
    return config


def to_stock(config: dict[str, Any], *, strict: bool = True) -> dict[str, Any]:
    """With `strict`, refuse by name what stock cannot reproduce; without, drop it, for use as a baseline."""
    config = copy.deepcopy(config)
    emtts.to_stock(config)
    refused = []
    for path, node, key in _modules(config):
        if node[key] in STOCK_TARGETS:
            options = node if key == "_target_" else node.get("params", {})
            translate = _translate_preprocessor if node[key] == FUSED_PREPROCESSOR else _translate_spec_augment
            refused += [f"{path}{name}={options.pop(name)!r}" for name in translate(options)]
            for name in _ONLY_FOR_SPEED:
                options.pop(name, None)
            node[key] = STOCK_TARGETS[node[key]]
        elif node[key].startswith(PREFIX):
            refused.append(f"{path}{key}={node[key]}")
    if refused and strict:
        raise InputError(
            f"stock NeMo cannot reproduce {', '.join(refused)}; change that in the model and save it again."
        )
    return config


def _translate_preprocessor(options: dict[str, Any]) -> list[str]:
    """Respell `options` for stock, and name those that are beyond it."""
    beyond = []
    if options.get("window", "hann") not in ("hann", "hamming", "blackman", "bartlett"):
        beyond.append("window")
    if options.get("pad_to") == "max":
        beyond.append("pad_to")
    if options.get("nb_augmentation_prob") and not options.get("n_fft"):
        beyond.append("nb_augmentation_prob")
    if options.get("nb_augmentation_prob") and options.get("rng") is not None:
        beyond.append("rng")
    if isinstance(options.get("normalize"), dict):
        warnings.warn("Stock NeMo applies fixed_mean and fixed_std only to batches of one.", stacklevel=2)
    return beyond


def _translate_spec_augment(options: dict[str, Any]) -> list[str]:
    if options.pop("legacy_mode", False):
        options["use_vectorized_spec_augment"] = False
    for name, off in _OFF.items():
        if options.get(name, off) == off:
            options.pop(name, None)
    beyond = [name for name in _OFF if name in options]
    if options.get("mask_value") == "mean":
        beyond.append("mask_value")
    uses_rng = options.get("rect_masks") or not options.get("use_vectorized_spec_augment", True)
    if uses_rng and options.get("rng") is not None:
        beyond.append("rng")
    return beyond


def _modules(node: Any, path: str = "") -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each mapping that names a class, with its dotted path and the naming key. Old checkpoints use `cls`."""
    if isinstance(node, dict):
        for key in ("_target_", "target", "cls"):
            if isinstance(node.get(key), str):
                yield path, node, key
    for name, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield from _modules(child, f"{path}{name}.")
