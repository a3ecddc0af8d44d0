"""The features of the switch that are not modules: other callbacks, and EasyMagpieTTS's lean step."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from nemo_ext.asr.outcomes import Outcomes
from nemo_ext.callbacks.exact_evaluation import ExactEvaluation
from nemo_ext.callbacks.length_bucketing import LengthBucketing
from nemo_ext.callbacks.prefetch import Prefetch
from nemo_ext.errors import InputError
from nemo_ext.families.emtts import EmttsFamily


def start_tts_step(model: LightningModule, outcomes: Outcomes, undo: ExitStack) -> None:
    if not outcomes.undecided(["tts_step"]):
        return
    if not EmttsFamily.serves(model):
        outcomes.skip("tts_step", "it is for EasyMagpieTTS")
        return
    from nemo_ext.tts.lean import lean_steps, why_not_lean

    if reason := why_not_lean(model):
        outcomes.skip("tts_step", reason)
    else:
        undo.enter_context(lean_steps(model))
        outcomes.turn_on("tts_step")


def callbacks_to_add(trainer: Any, outcomes: Outcomes) -> dict[str, Callback]:
    """By feature. One that the trainer has already keeps its own options."""
    kinds: dict[str, Any] = {"prefetch": Prefetch, "exact_evaluation": ExactEvaluation, "bucketing": LengthBucketing}
    try:
        kinds["offload"] = _placement_policy(trainer.lightning_module)
    except InputError as misfit:
        if outcomes.undecided(["offload"]):
            outcomes.skip("offload", str(misfit).rstrip("."))
    added = {}
    for feature, kind in kinds.items():
        if any(isinstance(each, kind) for each in trainer.callbacks):
            outcomes.turn_on(feature, "among the trainer's callbacks")
        elif outcomes.undecided([feature]):
            callback = kind()
            if hasattr(callback, "why_not_useful") and (reason := callback.why_not_useful(trainer)):
                outcomes.skip(feature, reason)
            else:
                added[feature] = callback
    return added


def set_up(added: dict[str, Callback], trainer: Trainer, stage: str, outcomes: Outcomes) -> None:
    """Lightning is already going through the list that these were not in."""
    for feature, callback in added.items():
        callback.setup(trainer, trainer.lightning_module, stage)
        if isinstance(callback, LengthBucketing) and not callback.state_dict():
            outcomes.skip(feature, "it plans plain manifest loaders; lhotse buckets with train_ds.use_bucketing=true")
        else:
            outcomes.turn_on(feature)


def _placement_policy(model: LightningModule) -> type:
    is_tts = any(base.__module__.startswith("nemo.collections.tts.") for base in type(model).__mro__)
    if not (is_tts and hasattr(model, "_codec_model")):
        raise InputError("it is for the Magpie TTS models")
    from nemo_ext.tts.placement import PlacementPolicy  # needs NeMo's TTS extras, and refuses NeMo 2.7

    return PlacementPolicy
