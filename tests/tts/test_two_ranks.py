"""Real DDP over gloo, where only rank 1 ever hears a user."""

import os
import time
from unittest import mock

import pytest
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.strategies import DDPStrategy
from nemo.collections.asr.models import EncDecSpeakerLabelModel

from nemo_ext import OffloadedEasyMagpieTTSModel as Ours
from tests.support import simulated_device
from tests.support.ranks import on_ranks
from tests.support.simulated_device_or_cuda import DEVICES, open_device
from tests.support.tiny_emtts import MULTI_TURN, assets, build_model, loader, make_batch, make_trainer, with_user_turns
from tests.support.tiny_emtts_on_device import SimulatedAccelerator, Witness, assert_equal_on


class SimulatedDDP(DDPStrategy):
    def determine_ddp_device_ids(self):
        """None, as for the CPU: Lightning takes ids to mean CUDA."""


def strategy_on(device):
    kind, accelerator = (
        (DDPStrategy, CUDAAccelerator) if device.type == "cuda" else (SimulatedDDP, SimulatedAccelerator)
    )
    # Gloo, unlike NCCL, lets two ranks share one GPU.
    return kind(accelerator(), parallel_devices=[device, device], process_group_backend="gloo")


def train_and_resume(world_size, kind, folder):
    device, rank = open_device(kind), int(os.environ["LOCAL_RANK"])
    if kind == "sim":
        simulated_device.carry_collectives_by_gloo()
    hear = with_user_turns if rank == 1 else dict
    training = loader([make_batch(rank), hear(make_batch(2 + rank)), make_batch(4 + rank)])
    validation = loader([hear(make_batch(6 + rank))])

    def run(epochs, offload, resume=None):
        switches = {"codec": offload, "validation_models": offload}
        model = build_model(Ours, run_val_inference=True, generated_steps=4, offload=switches, **MULTI_TURN)
        witness = Witness()
        options = {"accelerator": "auto", "devices": world_size, "max_epochs": epochs}
        trainer = make_trainer(folder, strategy=strategy_on(device), callbacks=[witness], **options)
        trainer.fit(model, training, validation, ckpt_path=resume)
        trainer.save_checkpoint(folder / f"epochs-{epochs}.ckpt")
        return {
            "training": witness.training,
            "validation": witness.validation,
            "metrics": witness.metrics,
            "weights": model.state_dict(),
        }

    return [[run(1, offload), run(2, offload, resume=folder / "epochs-1.ckpt")] for offload in (True, False)]


@pytest.mark.parametrize("kind", DEVICES)
@pytest.mark.slow
def test_two_ranks_train_validate_and_resume_when_only_one_has_user_turns(tmp_path, kind):
    ranks = on_ranks(2, train_and_resume, kind, tmp_path)
    device = torch.device("cuda" if kind == "cuda" else "cpu")
    for (offloaded, resident), codec in zip(ranks, (set(), {"codec"}), strict=True):
        for run, expected in zip(offloaded, resident, strict=True):
            assert run["training"] == [set(), codec, codec]
            assert run["validation"] == [{"codec", "asr", "speaker"}]
            assert {"val_loss", "val/cer", "val/wer", "val/ssim"} <= set(run["metrics"][0])
            assert_equal_on(device, run["metrics"], expected["metrics"])
            assert_equal_on(device, run["weights"], expected["weights"])
    assert_equal_on(device, *(offloaded[-1]["weights"] for offloaded, _ in ranks))


def fetch_slowly(world_size, folder):
    """NeMo's own download writes in place, and takes a file that exists for whole. This one copies, as slowly."""
    cached, whole = folder / "cached.nemo", (assets() / "speaker.nemo").read_bytes()

    def from_pretrained(name, refresh_cache=False, **options):
        if refresh_cache or not cached.exists():
            with (folder / "downloads").open("a") as log:
                print(os.environ["LOCAL_RANK"], file=log)
            cached.write_bytes(whole[:600])
            time.sleep(1)
            cached.write_bytes(whole)
        return EncDecSpeakerLabelModel.restore_from(str(cached), **options)

    model = build_model(Ours, run_val_inference=True, eval_models={"asr": str(assets() / "asr.nemo")})
    trainer = make_trainer(folder, strategy="ddp", devices=world_size, limit_val_batches=0)
    with mock.patch.object(EncDecSpeakerLabelModel, "from_pretrained", from_pretrained):
        trainer.validate(model, loader([make_batch()]), verbose=False)


@pytest.mark.slow
def test_one_rank_fetches_a_validation_model_while_the_other_waits_and_a_cut_file_is_fetched_again(tmp_path):
    (tmp_path / "cached.nemo").write_bytes((assets() / "speaker.nemo").read_bytes()[:600])
    on_ranks(2, fetch_slowly, tmp_path)
    assert (tmp_path / "downloads").read_text() == "0\n"
