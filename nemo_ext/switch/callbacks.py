"""The switch under a Trainer: `Accelerate`, which turns on everything that fits, and `FastFrontEnd`."""

from collections.abc import Mapping
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn

from nemo_ext.ops.backend import check_backend
from nemo_ext.replacements import REPLACEMENTS
from nemo_ext.switch import idle
from nemo_ext.switch.accelerate import accelerate
from nemo_ext.switch.choices import CALLBACKS, FEATURES, VARIABLE, Choices, callback_class
from nemo_ext.switch.first_call import TTS_STEPS, running
from nemo_ext.switch.optimizer import fused_updates, unfused_reason
from nemo_ext.switch.outcomes import Outcomes
from nemo_ext.switch.swap import keep_stock, swap_modules
from nemo_ext.switch.tdt_loss import restore_tdt_loss
from nemo_ext.switch.timing.trial import STEPS, Trial
from nemo_ext.switch.unused import refuse_an_ignored_model_class, warn_of_idle_modules
from nemo_ext.switch.yaml_callback import YamlCallback


class Accelerate(YamlCallback):
    """Turns on all that fits this model and loader and keeps the batches and the maths. `NEMO_EXT=1` adds it.

    The model's config is left alone, so what the run saves opens without this package.

    Args:
        **features: False leaves one off, True makes it an error if it does not fit, and a mapping gives it options.
            They are `front_end`, `spec_augment`, `encoder`, `joint`, `tts_step`, `optimizer`, `prefetch`, `offload`
            and `timing`; and, off unless named, `exact_evaluation` and `bucketing`.

    Example:
        Trainer(callbacks=[Accelerate(exact_evaluation=True, joint=False, encoder={"recompute": True})]).fit(model)
    """

    _trial: Trial | None = None  # On the class, since stored pickles may lack it.

    def __init__(self, **features: bool | Mapping[str, Any] | None) -> None:
        self.choices = Choices.of(features, "Accelerate").checked("Accelerate")
        self._pending: tuple[Choices, Outcomes] | None = None  # From `setup` until the modules are swapped.
        self._undo = ExitStack()
        self._awaits_first_step = False

    def __getstate__(self) -> dict[str, Any]:
        idle.mark_used(VARIABLE)  # A strategy that spawns its ranks runs a copy.
        return dict(vars(self))

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        idle.mark_used(VARIABLE)
        # The recipe may list one and the variable add another. The first acts for all, and later choices win.
        switches = [each for each in trainer.callbacks if isinstance(each, Accelerate)]
        if switches[0] is not self:
            return
        refuse_an_ignored_model_class(pl_module)
        running.add(self)
        restore_tdt_loss(pl_module)
        choices = Choices()
        for switch in switches:
            choices |= switch.choices
        outcomes = Outcomes.for_stage(choices, FEATURES, stage)
        self._pending = choices, outcomes
        strategy = trainer.strategy
        is_unsharded = isinstance(strategy, SingleDeviceStrategy | DDPStrategy) and not hasattr(
            strategy, "deepspeed_engine"
        )
        for row in REPLACEMENTS:
            if not is_unsharded and outcomes.undecided([row.feature]):
                outcomes.skip(row.feature, f"{type(strategy).__name__} shards the modules")
            if not is_unsharded or choices.disabled_reason(row.feature):
                keep_stock(pl_module, row)
        if not is_unsharded and outcomes.undecided(["optimizer"]):
            outcomes.skip("optimizer", f"{type(strategy).__name__} shards the optimizer")
        if outcomes.undecided(["tts_step"]):
            self._start_tts_step(pl_module, outcomes)
        self._add_callbacks(trainer, stage, choices, outcomes)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The modules are swapped here, in the first hook at which the model is on its device."""
        if self._pending is None:
            return
        (choices, outcomes), self._pending = self._pending, None
        self._awaits_first_step = trainer.state.fn == TrainerFn.FITTING
        swap_modules(pl_module, outcomes, choices.options, backward=self._awaits_first_step)
        if outcomes.undecided(["tts_step"]):
            reason = import_module(TTS_STEPS).why_not_lean_once_compared(pl_module)
            outcomes.skip("tts_step", reason) if reason else outcomes.turn_on("tts_step")
        if outcomes.undecided(["optimizer"]):
            self._fuse_optimizers(trainer, outcomes)
        if outcomes.undecided(["timing"]):
            self._start_trial(pl_module, choices, outcomes)
        outcomes.log(FEATURES)

    on_validation_start = on_test_start = on_predict_start = on_fit_start

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        if self._trial is not None:
            self._trial.before_step()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._awaits_first_step:
            self._awaits_first_step = False
            warn_of_idle_modules(pl_module)
        if self._trial is not None:
            self._trial.after_step()

    def teardown(self, *_: Any, **__: Any) -> None:
        running.discard(self)
        self._pending = self._trial = None
        self._undo.close()

    on_exception = teardown

    def _start_tts_step(self, model: LightningModule, outcomes: Outcomes) -> None:
        if not any(base.__name__ == "EasyMagpieTTSInferenceModel" for base in type(model).__mro__):
            outcomes.skip("tts_step", "it is for EasyMagpieTTS")
        elif reason := (steps := import_module(TTS_STEPS)).why_not_lean(model):
            outcomes.skip("tts_step", reason)
        else:
            import_module("nemo_ext.tts.codec_record").refuse_loaders_of_another_codec(model)
            self._undo.enter_context(steps.lean_steps(model, compares=False))  # `on_fit_start` compares.

    def _fuse_optimizers(self, trainer: Trainer, outcomes: Outcomes) -> None:
        reasons = {optimizer: unfused_reason(optimizer) for optimizer in trainer.optimizers}
        served = [optimizer for optimizer, reason in reasons.items() if not reason]
        for optimizer in served:
            self._undo.enter_context(fused_updates(optimizer))
        if served:
            outcomes.turn_on("optimizer", ", ".join(f"fused {type(each).__name__}" for each in served))
        else:
            outcomes.skip("optimizer", next(filter(None, reasons.values()), "the model has no optimizer"))

    def _start_trial(self, model: LightningModule, choices: Choices, outcomes: Outcomes) -> None:
        if (trial := Trial(model, choices)).places:
            self._trial = trial
            self._undo.callback(trial.close)
            outcomes.turn_on("timing", f"each swapped module against stock's, after {STEPS} steps")
        else:
            outcomes.skip("timing", "the switch swapped no module")

    def _add_callbacks(self, trainer: Any, stage: str, choices: Choices, outcomes: Outcomes) -> None:
        added = {}
        for feature in CALLBACKS:
            callback = _new_callback(feature, trainer, choices, outcomes)
            if callback is not None:
                added[feature] = callback
        # Go first, so that other callbacks find our modules in place. Checkpoints stay last, as Lightning has them.
        others = [each for each in trainer.callbacks if each is not self] + list(added.values())
        trainer.callbacks = [self, *sorted(others, key=lambda each: isinstance(each, Checkpoint))]
        for feature, callback in added.items():  # Lightning is calling `setup` on the old list, which lacks these.
            callback.setup(trainer, trainer.lightning_module, stage)
            if feature == "bucketing" and not callback.state_dict():
                outcomes.skip(
                    feature, "it plans plain manifest loaders; lhotse buckets with train_ds.use_bucketing=true"
                )
            else:
                options = choices.options.get(feature, {})
                outcomes.turn_on(feature, ", ".join(f"{name}={value}" for name, value in options.items()))


class FastFrontEnd(YamlCallback):
    """Swap in the fused preprocessor and the fast SpecAugment before training starts. Arguments as for `accelerate`.

    Example:
        Trainer(callbacks=[FastFrontEnd(spec_augment={"legacy_mode": True})]).fit(model)
    """

    def __init__(self, backend: str | None = None, spec_augment: Mapping[str, Any] | None = None) -> None:
        self.backend = None if backend is None else check_backend(backend)
        self.spec_augment = spec_augment

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        accelerate(pl_module, backend=self.backend, spec_augment=self.spec_augment)


def _new_callback(feature: str, trainer: Any, choices: Choices, outcomes: Outcomes) -> Callback | None:
    """The feature's callback, or None if it does not fit or the Trainer already has one."""
    model, is_undecided = trainer.lightning_module, outcomes.undecided([feature])
    if feature != "offload":
        kind = callback_class(feature)
    elif hasattr(model, "_codec_model") and _is_served_tts_model(model):
        # The policy alone, which leaves the validation models as they are.
        kind = import_module("nemo_ext.tts.offload.placement").PlacementPolicy
    else:
        if is_undecided:
            outcomes.skip(feature, "it is for the Magpie TTS models")
        return None
    if any(isinstance(each, kind) for each in trainer.callbacks):
        outcomes.turn_on(feature, "among the trainer's callbacks, with its own options")
    elif is_undecided:
        callback = kind(**choices.options.get(feature, {}))
        if not (reason := hasattr(callback, "why_not_useful") and callback.why_not_useful(trainer)):
            return callback
        outcomes.skip(feature, reason)
    return None


def _is_served_tts_model(model: LightningModule) -> bool:
    """Any of NeMo's TTS models, from the first release that has EasyMagpieTTS."""
    is_tts = any(base.__module__.startswith("nemo.collections.tts.") for base in type(model).__mro__)
    return is_tts and hasattr(import_module("nemo.collections.tts.models"), "EasyMagpieTTSModel")
