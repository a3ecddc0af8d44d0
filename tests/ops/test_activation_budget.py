import random
import sys

import pytest
import torch

from nemo_ext.errors import InputError
from nemo_ext.ops.activation_budget import ActivationBudget, LayerBytes, free_bytes

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("given", "size"), [("12MiB", 12 << 20), ("30 gib", 30 << 30), ("1.5GB", 1_500_000_000), (4096, 4096)]
)
def test_a_budget_is_read_with_its_unit(given, size):
    assert ActivationBudget.from_options("auto", given).limit == size


@pytest.mark.parametrize(
    ("recompute", "budget", "message"),
    [
        ("yes", None, "model.recompute='yes'"),
        (1, None, "model.recompute=1"),
        (False, "1GiB", "model.activation_budget has no effect with model.recompute=false"),
        *(("auto", size, "such as 12MiB") for size in (30, "30", "30G", "-1GiB", 0.5, True)),
    ],
)
def test_a_bad_option_is_named(recompute, budget, message):
    with pytest.raises(InputError, match=message):
        ActivationBudget.from_options(recompute, budget, "model.")


def test_auto_recomputes_the_fewest_layers_that_fit():
    rng = random.Random(0)
    for _ in range(200):
        layers = [LayerBytes(rng.randint(100, 900), rng.randint(0, 99)) for _ in range(rng.randint(0, 8))]
        limit, other = rng.randint(1, 4000), rng.randint(0, 200)
        kept = [
            other + sum(layer[index < count] for index, layer in enumerate(layers)) for count in range(len(layers) + 1)
        ]
        fewest = next((count for count, size in enumerate(kept) if size <= limit), len(layers))
        assert ActivationBudget("auto", limit).layers_to_recompute(layers, CPU, other_kept=other) == fewest


def test_true_and_false_take_no_notice_of_the_size():
    assert ActivationBudget(True).layers_to_recompute([LayerBytes(1, 0)] * 3, CPU) == 3
    assert ActivationBudget(False).layers_to_recompute([LayerBytes(1 << 60, 0)] * 3, CPU) == 0


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_without_a_budget_the_devices_free_memory_is_the_limit(name):
    device, auto = torch.device(name), ActivationBudget("auto")
    free = int(free_bytes(device))
    assert auto.layers_to_recompute([LayerBytes(free // 1000, 0)] * 10, device) == 0
    assert 0 < auto.layers_to_recompute([LayerBytes(free // 5, 0)] * 10, device) < 10
    assert auto.layers_to_recompute([LayerBytes(free // 1000, 0)] * 10, device, reserve=2 * free) == 10


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has cgroups.")
def test_a_containers_limit_counts_on_a_cpu(monkeypatch, tmp_path):
    monkeypatch.setattr("nemo_ext.ops.activation_budget._CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 3000\nfile 6000\nshmem 500\n")
    (tmp_path / "memory.max").write_text("10000\n")
    assert free_bytes(CPU) == 6500
    (tmp_path / "memory.max").write_text("max\n")
    assert free_bytes(CPU) > 2**20
