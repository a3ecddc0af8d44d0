import pytest

from nemo_ext.cli.bench.offload import validation as offload_validation
from nemo_ext.cli.bench.offload.measure import MIB, SETUPS
from tests.support.simulated_device_or_cuda import on_second_device
from tests.support.tiny_emtts_on_device import trainer_on


@pytest.mark.slow
@on_second_device
def test_the_benchmark_times_both_classes_with_the_stand_ins_in_place(device):
    def placed_trainer(default_root_dir, **options):
        return trainer_on(device, default_root_dir, max_epochs=1, num_sanity_val_steps=0, **options)

    stock, ours = offload_validation.measure(placed_trainer, rounds=1, scale=0.01)
    idle_bytes = 0.01 * 2**20 * sum(MIB[name] for name in SETUPS["parakeet"])
    assert stock["weight_bytes"] - ours["weight_bytes"] == pytest.approx(idle_bytes, rel=0.02)
    assert min(stock["seconds"].median, ours["seconds"].median) > 0
