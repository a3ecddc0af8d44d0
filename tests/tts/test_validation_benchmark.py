import pytest

from nemo_ext.cli.bench.offload import validation as offload_validation
from tests.support.simulated_device_or_cuda import on_second_device
from tests.support.tiny_emtts_on_device import trainer_on

MIB = 2**20


@pytest.mark.slow
@on_second_device
def test_the_benchmark_times_both_classes_with_the_stand_ins_in_place(device):
    def placed_trainer(default_root_dir, **options):
        return trainer_on(device, default_root_dir, **options)

    stock, ours = passes = offload_validation.measure(placed_trainer, rounds=1, scale=0.01)
    assert 28 * MIB < stock.weight_bytes_in_training - ours.weight_bytes_in_training < 29 * MIB
    assert min(stock.seconds.median, ours.seconds.median) > 0
    assert "| nemo_ext " in offload_validation.describe(passes)
