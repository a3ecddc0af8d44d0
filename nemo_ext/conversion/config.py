"""Translating a model config between stock NeMo's classes and ours, without importing either."""

import copy
from collections.abc import Iterator
from typing import Any

from nemo_ext.conversion import emtts
from nemo_ext.errors import InputError
from nemo_ext.replacements import PREFIX, replacement_for


def to_fast(config: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    emtts.to_fast(config)
    for _, node, key in _modules(config):
        replacement = replacement_for(node[key])
        if replacement is not None and replacement.by_default:
            node[key] = replacement.target
    return config


def to_stock(config: dict[str, Any], *, strict: bool = True) -> dict[str, Any]:
    """With `strict`, refuse by name what stock cannot reproduce; without, drop it, for use as a baseline."""
    config = copy.deepcopy(config)
    emtts.to_stock(config)
    refused = []
    for path, node, key in _modules(config):
        replacement = replacement_for(node[key])
        if replacement is not None and node[key] == replacement.target:
            options = node if key == "_target_" else node.get("params", {})
            refused += [f"{path}{name}={options.pop(name)!r}" for name in replacement.respell_for_stock(options)]
            for name in replacement.speed_options:
                options.pop(name, None)
            node[key] = replacement.stock_targets[0]
        elif node[key].startswith(PREFIX):
            refused.append(f"{path}{key}={node[key]}")
    if refused and strict:
        raise InputError(
            f"stock NeMo cannot reproduce {', '.join(refused)}; change that in the model and save it again."
        )
    return config


def _modules(node: Any, path: str = "") -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each mapping that names a class, with its dotted path and the naming key. Old checkpoints use `cls`."""
    if isinstance(node, dict):
        for key in ("_target_", "target", "cls"):
            if isinstance(node.get(key), str):
                yield path, node, key
    for name, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield from _modules(child, f"{path}{name}.")
