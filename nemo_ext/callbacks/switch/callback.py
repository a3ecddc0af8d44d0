"""The callback that turns on everything that fits."""

import weakref
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn

from nemo_ext.asr.fitting import fit_replacements
from nemo_ext.asr.outcomes import Outcomes
from nemo_ext.callbacks.base import YamlCallback
from nemo_ext.callbacks.switch import companions
from nemo_ext.callbacks.switch.choices import FEATURES, VARIABLE, Choices
from nemo_ext.callbacks.switch.unused import IdleModules, warn_of_an_ignored_model_class
from nemo_ext.plumbing import idle
from nemo_ext.replacements import REPLACEMENTS

_running: "weakref.WeakSet[Accelerate]" = weakref.WeakSet()
_transcribed: "weakref.WeakSet[LightningModule]" = weakref.WeakSet()


class Accelerate(YamlCallback):
    """Turns on all that fits this model and loader and keeps the batches and the maths. `NEMO_EXT=1` adds it.

    The model's config is left alone, so what the run saves opens without this package.

    Args:
        **features: False leaves one off, and True makes it an error if it does not fit. They are `front_end`,
            `spec_augment`, `encoder`, `joint`, `tts_step`, `prefetch` and `offload`; and, off unless True,
            `exact_evaluation` and `bucketing`.

    Example:
        Trainer(callbacks=[Accelerate(exact_evaluation=True, encoder=False)]).fit(model)
    """

    def __init__(self, **features: bool | None) -> None:
        self._choices = Choices.of(features, "Accelerate")
        self._outcomes: Outcomes | None = None  # From `setup` until the modules are swapped.
        self._undo = ExitStack()
        self._idle_modules = IdleModules()

    def __getstate__(self) -> dict[str, Any]:
        idle.settle(VARIABLE)  # A strategy that spawns its ranks runs a copy.
        return dict(vars(self))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        idle.settle(VARIABLE)
        # The recipe may list one and the variable add another. The first acts for all, and later choices win.
        switches = [each for each in _callbacks(trainer) if isinstance(each, Accelerate)]
        if switches[0] is not self:
            return
        _running.add(self)
        choices = Choices({name: is_on for each in switches for name, is_on in each._choices.named.items()})
        self._outcomes = Outcomes(choices.required)
        for feature in FEATURES:
            if reason := choices.why_off(feature) or _why_not_in_stage(feature, stage):
                self._outcomes.leave_off(feature, reason)
        warn_of_an_ignored_model_class(pl_module)
        companions.start_tts_step(pl_module, self._outcomes, self._undo)
        added = companions.callbacks_to_add(trainer, self._outcomes)
        self._join(trainer, added)
        companions.set_up(added, trainer, stage, self._outcomes)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The first moment at which the model is on its device. Parameters are shared, so DDP notices nothing."""
        if (outcomes := self._outcomes) is None:
            return
        self._outcomes = None
        strategy = trainer.strategy
        if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or hasattr(strategy, "deepspeed_engine"):
            for feature in outcomes.undecided(each.feature for each in REPLACEMENTS):
                outcomes.skip(feature, f"{type(strategy).__name__} takes the modules apart")
        fit_replacements(pl_module, outcomes, all_ranks_agree=strategy.reduce_boolean_decision)
        outcomes.log(FEATURES)
        if trainer.state.fn == TrainerFn.FITTING:
            self._idle_modules.watch(pl_module)

    on_validation_start = on_test_start = on_predict_start = on_fit_start

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._idle_modules.report()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish()

    def _join(self, trainer: Any, added: dict[str, Callback]) -> None:
        """Go first, so that other callbacks find our modules in place. Checkpoints stay last, as Lightning has them."""
        others = [each for each in trainer.callbacks if each is not self] + list(added.values())
        trainer.callbacks = [self, *sorted(others, key=lambda each: isinstance(each, Checkpoint))]

    def _finish(self) -> None:
        _running.discard(self)
        self._outcomes = None
        self._idle_modules.stop()
        self._undo.close()


def accelerate_transcription(model: LightningModule, choices: Choices) -> None:
    """Swap the modules that inference runs, once for each model."""
    # Inside a Trainer's run the model is either done already, or a judge that the run has put on the host.
    if _running or model in _transcribed:
        return
    idle.settle(VARIABLE)
    outcomes = Outcomes(choices.required)
    features = [each.feature for each in REPLACEMENTS]
    for feature in features:
        if reason := choices.why_off(feature) or _why_not_in_stage(feature, TrainerFn.PREDICTING):
            outcomes.leave_off(feature, reason)
    fit_replacements(model, outcomes)
    outcomes.log([*features, *outcomes.undecided(sorted(choices.required))], otherwise="it needs a Trainer's run")
    _transcribed.add(model)


def _why_not_in_stage(feature: str, stage: str) -> str | None:
    if feature in ("spec_augment", "bucketing") and stage != TrainerFn.FITTING:
        return "it acts only in training"
    if feature in ("joint", "exact_evaluation", "prefetch") and stage == TrainerFn.PREDICTING:
        return "it acts only in training and evaluation"
    return None


def _callbacks(trainer: Any) -> list[Callback]:
    return trainer.callbacks
