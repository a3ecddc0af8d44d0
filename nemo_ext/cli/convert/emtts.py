"""Switching a saved EasyMagpieTTS config between NeMo's class and ours. The weights are the same."""

import warnings
from typing import Any

from nemo_ext.errors import InputError
from nemo_ext.replacements import EMTTS_TARGET, STOCK_EMTTS_TARGETS
from nemo_ext.tts import options


def to_fast(config: dict[str, Any]) -> None:
    """Point a stock EasyMagpieTTS config at our class. Any other config is left alone."""
    if config.get("target") not in STOCK_EMTTS_TARGETS:
        return
    if keys := options.switched_on(config, options.MULTI_TURN + options.NOT_IMPLEMENTED):
        raise InputError(
            f"this model sets {', '.join(keys)}, which NeMo 3.0.0 ignores and NeMo's main branch trains with other "
            "weights, so converting it would change its speech. Keep it as it is."
        )
    config["target"] = EMTTS_TARGET


def to_stock(config: dict[str, Any]) -> None:
    """Point our EasyMagpieTTS config at NeMo's class. Any other config is left alone."""
    if config.get("target") != EMTTS_TARGET:
        return
    if options.is_multi_turn(config):
        keys = options.switched_on(options.multi_turn(config), options.MULTI_TURN)
        raise InputError(
            f"stock NeMo cannot reproduce {', '.join(keys)}; this model needs nemo_ext to speak as trained."
        )
    if chosen := options.chosen_eval_models(config):
        # Left on, it would download other models on every restore and report their scores under the same names.
        config["run_val_inference"] = False
        warnings.warn(f"stock NeMo cannot use {', '.join(chosen)}, so run_val_inference is now off.", stacklevel=2)
    own = ("offload", "eval_models", "lean_steps", "recompute", "activation_budget")
    for key in (*own, options.OWN_MULTI_TURN, *options.MULTI_TURN):
        config.pop(key, None)
    config["target"] = STOCK_EMTTS_TARGETS[0]
