"""The training in `nemo-ext demo asr`: one recipe, as stock and under the switch."""

import statistics
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import numpy as np
from matplotlib.figure import Figure
from nemo.collections.asr.metrics.wer import word_error_rate
from nemo.collections.asr.models import ASRModel, EncDecCTCModel
from omegaconf import DictConfig, OmegaConf

from nemo_ext.cli.audio import load_audio, with_readable_audio
from nemo_ext.cli.convert.config import to_stock
from nemo_ext.cli.formats.recipes import load_recipe, section
from nemo_ext.cli.measuring.memory import format_peak
from nemo_ext.cli.measuring.report import table
from nemo_ext.cli.measuring.timing import keep_allocator_warm
from nemo_ext.cli.measuring.trainer import StepMeter
from nemo_ext.files import atomic_output, recipe_path
from nemo_ext.quiet_nemo import explained
from nemo_ext.switch.callbacks import Accelerate
from nemo_ext.training.manifests.manifest import Utterance, write_manifest

_STOCK, _SWITCH = "Stock", "NEMO_EXT=1"
_STOCK_SECONDS = 75
_CURVE_POINTS = 6


def train_and_transcribe(
    utterances: list[Utterance], folder: Path, epochs: int | None, output: Path | None, plot: Path | None
) -> None:
    utterances = list(with_readable_audio(utterances))
    held_out, training = utterances[::10], [utterance for index, utterance in enumerate(utterances) if index % 10]
    recipe = _stock_recipe(training, write_manifest(folder / "train.json", training))
    recipe.trainer.max_epochs = epochs or recipe.trainer.max_epochs

    print("Measuring the peak memory of a step, with stock NeMo and with NEMO_EXT=1.", flush=True)
    peaks = [_peak_of_a_step(recipe, callbacks) for callbacks in ([], [Accelerate(timing=False)])]
    keep_allocator_warm()
    print(f"Training on {len(training)} utterances with stock NeMo.", flush=True)
    stock, stock_meter = _train(recipe, [], seconds=None if epochs else _STOCK_SECONDS)
    print("Training again with NEMO_EXT=1, on the same batches.", flush=True)
    ours, our_meter = _train(recipe, [Accelerate(), _StopAfter(len(stock_meter.losses))], seconds=None)
    meters = {_STOCK: stock_meter, _SWITCH: our_meter}

    saved = folder / "demo.nemo"
    with explained("cannot save the model", "free some space, or point TMPDIR elsewhere"):  # torch gives no errno
        ours.save_to(str(saved))
    restored = ASRModel.restore_from(str(saved))
    if output:
        content = saved.read_bytes()
        with atomic_output(output) as partial:
            partial.write_bytes(content)
    print(f"Saved and restored {output or 'the model'}, with stock's {type(restored.encoder).__name__}.\n")

    error_rates = [f"{_error_rate(model, held_out, recipe.model.sample_rate):.1%}" for model in (stock, restored)]
    rows = [*_loss_rows(stock_meter, our_meter), [f"WER on {len(held_out)} held-out utterances", *error_rates]]
    medians = [statistics.median(meter.seconds) for meter in meters.values()]
    rows.append(["Median step", *(f"{seconds * 1e3:.0f} ms" for seconds in medians)])
    rows.append(["Peak memory of a step", *map(format_peak, peaks)])
    print(table(["", *meters], rows))
    print(f"\nA step was {medians[0] / medians[1]:.2f}× as fast. `nemo-ext profile` measures that for your own job.")
    if plot:
        _plot_losses(meters, plot)
        print(f"Wrote {plot}.")


class _StopAfter(pl.Callback):
    """Unlike `max_steps`, it leaves the learning-rate schedule as it is."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        trainer.should_stop = trainer.global_step >= self._steps


def _peak_of_a_step(recipe: DictConfig, callbacks: list[Any]) -> int | None:
    meter = StepMeter(memory_step=1)  # by then the kernels are compiled
    _train(recipe, [*callbacks, _StopAfter(2), meter], seconds=None)
    return meter.peak_bytes


def _train(recipe: DictConfig, callbacks: list[Any], seconds: int | None) -> tuple[ASRModel, StepMeter]:
    pl.seed_everything(0, verbose=False)
    meter = StepMeter()
    options = {**recipe.trainer, "callbacks": [*callbacks, meter], "max_time": seconds and {"seconds": seconds}}
    trainer = pl.Trainer(**options, enable_model_summary=False, limit_val_batches=0)
    model = EncDecCTCModel(recipe.model.copy(), trainer)
    trainer.fit(model)
    return model, meter


def _stock_recipe(training: list[Utterance], manifest: Path) -> DictConfig:
    path = recipe_path("asr/conformer_ctc_small.yaml")
    recipe = load_recipe(path, ["~model.validation_ds"])
    # The characters of the transcripts, as they are, in any script.
    recipe.model.labels = sorted({" ", *"".join(utterance.text for utterance in training)})
    recipe.model.train_ds.merge_with(
        {"manifest_filepath": str(manifest), "parser": "base", "channel_selector": "average"}
    )
    recipe.model.preprocessor.dither = 0.0  # Ours draws other noise, and the two curves should be comparable.
    recipe.model = OmegaConf.create(to_stock(section(recipe, "model", path) or {}))
    return recipe


def _error_rate(model: ASRModel, utterances: list[Utterance], sample_rate: int) -> float:
    audio = [load_audio(utterance, sample_rate) for utterance in utterances]
    transcripts = [hypothesis.text for hypothesis in model.transcribe(audio, verbose=False)]
    return word_error_rate(transcripts, [utterance.text for utterance in utterances])


def _loss_rows(*meters: StepMeter) -> list[list[str]]:
    steps = len(meters[0].losses)
    return [
        [
            f"Loss, steps {span[0] + 1} to {span[-1] + 1}",
            *(f"{np.take(each.losses, span).mean():.2f}" for each in meters),
        ]
        for span in np.array_split(np.arange(steps), min(steps, _CURVE_POINTS))
    ]


def _plot_losses(meters: dict[str, StepMeter], path: Path) -> None:
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    by_step, by_time = figure.subplots(ncols=2, sharey=True)
    for name, meter in meters.items():
        by_step.plot(meter.losses, label=name, linewidth=0.8, alpha=0.8)
        by_time.plot(np.cumsum(meter.seconds), meter.losses, linewidth=0.8, alpha=0.8)
    by_step.set(xlabel="Step", ylabel="Training loss", yscale="log")
    by_time.set(xlabel="Seconds spent in steps")
    by_step.legend(frameon=False)
    with atomic_output(path) as partial:
        figure.savefig(partial, dpi=100)
