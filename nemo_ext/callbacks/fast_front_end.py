"""`accelerate` as a callback, for scripts that load their model instead of building it from the recipe."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from nemo_ext.asr.accelerate import accelerate
from nemo_ext.callbacks.base import YamlCallback
from nemo_ext.ops.backend import check_backend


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
