"""Training the tiny EasyMagpieTTS on a second device, and watching where its frozen models are."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy

from tests.support.tiny_emtts import make_trainer

AUXILIARY = {
    "codec": "_codec_model",
    "asr": "_eval_asr_model",
    "speaker": "_eval_speaker_verification_model",
    "whisper": "whisper_model",
}


class SimulatedAccelerator(pl.accelerators.CPUAccelerator):
    def setup_device(self, device):
        """The CPU's accelerator, but for its refusal of other devices."""


def trainer_on(device, folder, precision="32-true", **options):
    if device.type in ("cpu", "cuda"):
        return make_trainer(folder, accelerator=device.type, precision=precision, **options)
    if precision == "bf16-mixed":  # Lightning would autocast the CPU.
        options["plugins"] = [MixedPrecision(precision, device.type)]
    else:
        options["precision"] = precision
    strategy = SingleDeviceStrategy(device, accelerator=SimulatedAccelerator())
    return make_trainer(folder, accelerator="auto", strategy=strategy, **options)


def auxiliary_models(model):
    found = {name: getattr(model, attribute, None) for name, attribute in AUXILIARY.items()}
    return {name: part for name, part in found.items() if part is not None}


def on_device(model):
    """The names of the auxiliary models that have any parameter off the host."""
    parts = auxiliary_models(model).items()
    return {name for name, part in parts if any(not weight.is_cpu for weight in part.parameters())}


class Witness(pl.Callback):
    """Records what a run computes and where the weights are, from the tensors themselves."""

    def __init__(self):
        self.losses, self.metrics = [], []
        self.training = []  # What was on the device after each training batch.
        self.validation = []  # The same after each validation or test batch.
        self.codec_runs = []  # (global step, device of the input, device of the weights).
        self.codec_arrivals = []  # The global steps at which it ran from a new copy of its weights.
        self._hooks = []

    def setup(self, trainer, pl_module, stage):
        codec = pl_module._codec_model

        def note(_module, _args, kwargs):
            weight = next(codec.audio_encoder.parameters())
            self.codec_runs.append((trainer.global_step, next(iter(kwargs.values())).device, weight.device))
            storage = weight.untyped_storage()
            if not hasattr(storage, "seen"):
                storage.seen = True  # Lasts as long as this copy of the weights does.
                self.codec_arrivals.append(trainer.global_step)

        parts = (codec.audio_encoder, codec.audio_decoder)
        self._hooks = [part.register_forward_pre_hook(note, with_kwargs=True) for part in parts]

    def teardown(self, trainer, pl_module, stage):
        for hook in self._hooks:
            hook.remove()

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].item())
        self.training.append(on_device(pl_module))

    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, batch_idx, dataloader_idx=0):
        self.validation.append(on_device(pl_module))

    on_test_batch_end = on_validation_batch_end

    def on_validation_end(self, trainer, pl_module):
        metrics = trainer.callback_metrics
        self.metrics.append({name: value.item() for name, value in metrics.items() if name.startswith("val")})


def assert_equal_on(device, actual, expected):
    """Bit for bit, except on CUDA, whose backward kernels add in no fixed order."""
    tolerance = {"rtol": 1e-4, "atol": 1e-5} if device.type == "cuda" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(actual, expected, **tolerance)
