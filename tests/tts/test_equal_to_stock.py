"""Offloading changes where weights wait, and nothing that is computed."""

import json

import lightning.pytorch as pl
import pytest
import torch

from nemo_ext import OffloadAuxiliaryModels, OffloadedEasyMagpieTTSModel
from tests.support.simulated_device_or_cuda import live_bytes, on_second_device
from tests.support.tiny_emtts import CONVERTER, Stock, build_model, loader, make_batch
from tests.support.tiny_emtts_on_device import Witness, assert_equal_on, auxiliary_models, trainer_on

pytestmark = pytest.mark.slow
RAW = ("audio", "context_audio")
METRICS = {"val_loss", "val/codebook_loss", "val/cer", "val/wer", "val/ssim"}
LANGUAGE_METRICS = {f"val/{metric}_lang_{language}" for metric in ("cer", "wer") for language in ("en", "de")}
# Model options, and the keys that are waveforms in each training batch.
CASES = {
    "cached codes": ({}, [(), ()]),
    "raw audio": ({}, [RAW, RAW]),
    "a mix": ({}, [(), ("audio",), (), ("context_audio",)]),
    "a converter": (CONVERTER, [(), RAW]),
    "Whisper": ({"use_multilingual_asr": True}, [(), ()]),
}
CONTENDERS = {
    "the subclass": (OffloadedEasyMagpieTTSModel, list),
    "the callback": (Stock, lambda: [OffloadAuxiliaryModels()]),
}


def results_of(kind, callbacks, device, folder, options, raw_keys, *, reseed=False, **trainer_options):
    # Guidance dropout and sampling draw random numbers, so a disturbed generator shows too.
    model = build_model(
        kind, run_val_inference=True, cfg_unconditional_prob=0.3, generated_steps=4, lean_steps=False, **options
    )
    training = [make_batch(seed, raw=raw) for seed, raw in enumerate(raw_keys)]
    validation = [{**make_batch(9, raw=raw_keys[-1]), "languages": ["en", "de"]}]
    witness = Witness()
    trainer = trainer_on(device, folder, callbacks=[witness, *callbacks], val_check_interval=0.5, **trainer_options)
    if reseed:
        pl.seed_everything(1, verbose=False)
    trainer.fit(model, loader(training), loader(validation))
    # An untrained model's error rate is capped at 1 whatever is heard, so compare the transcripts as well.
    files = sorted((folder / "val_audios").glob("*.json"))
    transcripts = [json.loads(file.read_text())["pred_transcript"] for file in files]
    return {"losses": witness.losses, "metrics": witness.metrics, "weights": model.state_dict()}, transcripts


def assert_contenders_equal_stock(device, folder, options, raw_keys, **run_options):
    expected, heard = results_of(Stock, [], device, folder / "stock", options, raw_keys, **run_options)
    names = METRICS | (LANGUAGE_METRICS if options.get("use_multilingual_asr") else set())
    assert [set(metrics) for metrics in expected["metrics"]] == [names, names]
    assert any(heard)
    for name, (kind, callbacks) in CONTENDERS.items():
        actual, transcripts = results_of(kind, callbacks(), device, folder / name, options, raw_keys, **run_options)
        assert_equal_on(device, actual, expected)
        assert transcripts == heard, name


# The next test has cached codes alone. What waits on the host does not depend on the precision.
@pytest.mark.parametrize(
    ("case", "precision"),
    [("raw audio", "32-true"), ("a mix", "bf16-mixed"), ("a converter", "bf16-mixed"), ("Whisper", "32-true")],
)
@on_second_device
def test_losses_metrics_and_weights_equal_stocks(device, tmp_path, case, precision):
    assert_contenders_equal_stock(device, tmp_path, *CASES[case], precision=precision)


@on_second_device
def test_results_equal_stocks_when_the_seed_is_set_after_the_model_is_built(device, tmp_path):
    # DDP always does this.
    assert_contenders_equal_stock(device, tmp_path, *CASES["cached codes"], reseed=True)


def test_results_equal_stocks_on_the_cpu(tmp_path):
    assert_contenders_equal_stock(torch.device("cpu"), tmp_path, *CASES["a mix"])


@on_second_device
def test_mixed_precision_really_changes_the_numbers_on_this_device(device, tmp_path):
    losses = []
    for precision in ("32-true", "bf16-mixed"):
        witness = Witness()
        trainer_on(device, tmp_path, precision, callbacks=[witness]).fit(build_model(), loader([make_batch()]))
        losses += witness.losses
    assert losses[0] != losses[1]


class MemoryGauge(pl.Callback):
    def __init__(self):
        self.live = []

    def on_train_batch_end(self, trainer, *_):
        self.live.append(live_bytes(trainer.strategy.root_device))


@pytest.mark.parametrize("whisper", [False, True])
@on_second_device
def test_training_on_cached_codes_frees_99_percent_of_the_auxiliary_models(device, tmp_path, whisper):
    def memory_of(kind, callbacks):
        before, gauge = live_bytes(device), MemoryGauge()
        model = build_model(kind, run_val_inference=True, use_multilingual_asr=whisper, generated_steps=4)
        # Both steps follow a validation, which fetches everything: the sanity check, then the first epoch's.
        trainer = trainer_on(device, tmp_path, callbacks=[gauge, *callbacks], max_epochs=2, num_sanity_val_steps=1)
        trainer.fit(model, loader([make_batch()]), loader([make_batch(1)]))
        weights = torch.nn.ModuleDict(auxiliary_models(model))
        storages = {w.data_ptr(): w.nbytes for w in (*weights.parameters(), *weights.buffers())}
        return [live - before for live in gauge.live], sum(storages.values())

    if device.type == "cuda":
        memory_of(Stock, [])  # cuBLAS keeps the workspace that it allocates on first use.
    stock, size = memory_of(Stock, [])
    for name, (kind, callbacks) in CONTENDERS.items():
        ours, _ = memory_of(kind, callbacks())
        saved = [theirs - mine for theirs, mine in zip(stock, ours, strict=True)]
        print(f"{name} saved {saved} of {size} bytes")
        assert min(saved) >= 0.99 * size, f"{name} saved {saved} of {size} bytes"
