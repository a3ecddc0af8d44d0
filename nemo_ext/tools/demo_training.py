"""The training in `nemo-ext demo asr`."""

from pathlib import Path

import lightning.pytorch as pl
from nemo.collections.asr.metrics.wer import word_error_rate
from nemo.collections.asr.models import ASRModel, EncDecCTCModel
from omegaconf import DictConfig

from nemo_ext.bench.contenders import ASR_RECIPE, contenders, noise_batch
from nemo_ext.bench.kernels import compare
from nemo_ext.formats.files import atomic_output, recipe_path
from nemo_ext.formats.manifest import Utterance, write_manifest
from nemo_ext.formats.recipes import load_recipe
from nemo_ext.measuring.timing import keep_allocator_warm
from nemo_ext.tools.audio import load_audio, with_readable_audio


def train_and_transcribe(utterances: list[Utterance], folder: Path, epochs: int | None, output: Path | None) -> None:
    keep_allocator_warm()
    utterances = list(with_readable_audio(utterances))
    held_out, training = utterances[::10], [utterance for index, utterance in enumerate(utterances) if index % 10]
    recipe = _recipe(training, write_manifest(folder / "train.json", training))

    print(f"Training on {len(training)} utterances.", flush=True)
    pl.seed_everything(0)
    limit = {"max_epochs": epochs} if epochs else {"max_time": {"seconds": 100}}
    trainer = pl.Trainer(
        **{**recipe.trainer, **limit, "callbacks": []}, enable_model_summary=False, limit_val_batches=0
    )
    model = EncDecCTCModel(recipe.model, trainer)
    trainer.fit(model)

    path = output or folder / "demo.nemo"
    with atomic_output(path) as partial:
        model.save_to(str(partial))
    restored = ASRModel.restore_from(str(path))
    print(f"Saved and restored {output or 'the model'}, with its {type(restored.preprocessor).__name__}.")

    audio = [load_audio(utterance, recipe.model.sample_rate) for utterance in held_out]
    heard = [hypothesis.text for hypothesis in restored.transcribe(audio, verbose=False)]
    said = [utterance.text for utterance in held_out]
    for reference, hypothesis in list(zip(said, heard, strict=True))[:3]:
        print(f"  said {reference!r}, heard {hypothesis!r}")
    print(f"WER on {len(said)} held-out utterances: {word_error_rate(heard, said):.1%}")

    pair = contenders(restored.device, "auto").front_end(ASR_RECIPE, True)
    timing = compare("", "", (pair.baseline, pair.ours), noise_batch(restored.device), rounds=5)
    print(
        f"Front end on 32 × 16 s, {restored.device}: {timing.speed_up.format('×', digits=1)} as fast as stock NeMo's."
    )
    print("That is one part of a step; `nemo-ext profile` measures the gain for your whole job.")


def _recipe(training: list[Utterance], manifest: Path) -> DictConfig:
    recipe = load_recipe(recipe_path("asr/conformer_ctc_small.yaml"), ["~model.validation_ds"])
    # The characters of the transcripts, as they are, in any script.
    recipe.model.labels = sorted({" ", *"".join(utterance.text for utterance in training)})
    recipe.model.train_ds.merge_with(
        {"manifest_filepath": str(manifest), "parser": "base", "channel_selector": "average"}
    )
    return recipe
