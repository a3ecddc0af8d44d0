"""`Prefetcher` on NeMo's manifest loader, feeding a small Conformer."""

import functools
import itertools
import tempfile
from pathlib import Path

import torch
from nemo.collections.asr.models import EncDecCTCModel

from nemo_ext.cli.bench.batching.model import small_recipe, utterances_of
from nemo_ext.cli.bench.kernels.training_step import ctc_step
from nemo_ext.cli.bench.prefetch.measure import WARM_UP_BATCHES, WORKERS, Copied, Timing
from nemo_ext.training.manifests.manifest import write_manifest

_BATCH_SIZE = 8


def measure(manifest: Path | None, device: torch.device, *, rounds: int, batches: int) -> Timing:
    """Every contender gets the same batches: the manifest's first, repeated if it is short."""
    with tempfile.TemporaryDirectory() as name:
        utterances = itertools.cycle(utterances_of(manifest, Path(name)))
        chosen = itertools.islice(utterances, (WARM_UP_BATCHES + batches) * _BATCH_SIZE)
        clean = write_manifest(Path(name) / "train.json", chosen)
        config = small_recipe(clean, clean).model
        config.train_ds.update(
            batch_size=_BATCH_SIZE, shuffle=False, num_workers=WORKERS, pin_memory=device.type == "cuda"
        )
        model = EncDecCTCModel(config).to(device).train()
        step = functools.partial(ctc_step, model, torch.optim.AdamW(model.parameters()))
        loader = model.train_dataloader()
        return Timing.of("NeMo's loader; small Conformer", loader, list(Copied(loader, device)), step, device, rounds)
