"""`nemo-ext profile` on an EasyMagpieTTS recipe. NeMo is imported only after the recipe has been checked."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from nemo_ext.cli.formats.datasets import Speech
from nemo_ext.cli.formats.recipes import section
from nemo_ext.errors import InputError
from nemo_ext.progress import say
from nemo_ext.quiet_nemo import import_nemo_quietly


def is_emtts_recipe(recipe: DictConfig) -> bool:
    keys = set(recipe.model.keys())  # Not `in`, which is false for a value that is still ???.
    return {"codecmodel_path", "hidden_dim"} <= keys and bool(keys & {"transformer_hf_backend", "decoder_type"})


def profile_emtts(recipe: DictConfig, origin: Path, *, steps: int, rounds: int, plot: Path | None) -> None:
    """Train and validate on the recipe's own data, with stock's steps and the lean ones, and print what each takes."""
    config = _model_config(recipe, origin)
    import_nemo_quietly()
    from nemo_ext.cli.clips import check_whole
    from nemo_ext.cli.measuring.report import hardware
    from nemo_ext.cli.profile.emtts_runs import measure
    from nemo_ext.cli.profile.emtts_summary import describe, draw
    from nemo_ext.cli.profile.results import TRAINER_KEYS

    for name in ("train_ds", "validation_ds"):
        if (data := config.get(name) or {}).get("use_lhotse") and isinstance(data.get("dataset"), dict):
            speech = Speech(data["dataset"] | {"use_lhotse": True}, [], f"model.{name} of {origin}")
            check_whole(speech, filtered=True, quick=True)
    trainer = {key: OmegaConf.select(recipe, f"trainer.{key}") for key in TRAINER_KEYS}
    given = {key: value for key, value in trainer.items() if value is not None}
    say("Building the model, and training it with each kind of step")
    profile = measure(OmegaConf.create(config), given, origin, steps=steps, rounds=rounds)
    print(f"EasyMagpieTTS, {profile.weights / 1e6:.1f} M weights, {rounds} rounds of {profile.steps} steps")
    print(f"{hardware(profile.device)}\n")
    if plot:
        draw(profile, plot, origin.name)
        print(f"Wrote {plot}.\n")
    print(describe(profile))


def _model_config(recipe: DictConfig, origin: Path) -> dict[str, Any]:
    config = section(recipe, "model", origin) or {}
    if not config.get("train_ds"):
        raise InputError(f"{origin} has no model.train_ds; give the recipe that you train with.")
    if not Path(str(config["codecmodel_path"])).is_file():
        raise InputError(
            f"{origin}: model.codecmodel_path is {config['codecmodel_path']!r}; give a codec's .nemo file."
        )
    # A schedule would need the real run's length, and costs no time.
    optim = {key: value for key, value in (config.get("optim") or {}).items() if key != "sched"}
    return config | {"optim": optim or {"name": "adamw", "lr": 1e-4}, "test_ds": None, "lean_steps": True}
