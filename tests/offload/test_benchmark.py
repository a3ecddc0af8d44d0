import json
import subprocess
import sys

import pytest
import torch

from nemo_ext.cli.bench.offload import measure as offload
from tests.support.simulated_device_or_cuda import on_second_device

WITH_ONLY_TORCH = """
import runpy, sys
sys.modules.update(dict.fromkeys(["nemo", "lightning", "hydra", "omegaconf", "librosa", "yaml", "numba"]))
runpy.run_module("nemo_ext", run_name="__main__")
"""


def bench(*arguments):
    command = [sys.executable, "-c", WITH_ONLY_TORCH, "bench", "offload", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="describes a machine with no GPU")
def test_without_a_gpu_it_reports_bytes_and_moves_and_no_times(tmp_path):
    done = bench("--json", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    assert "no times" in done.stdout and ", ms" not in done.stdout
    results = json.loads((tmp_path / "out.json").read_text())["results"]["stand_ins"]
    # One is read from the weights' devices, and the other is the manager's own count.
    assert all(one["bytes_saved"] == one["bytes_uploaded"] > 0 for one in results)
    for one in results:
        assert one["uploads"] == one["evictions"] == len(one["models"].split(" + "))
        assert one["bytes_copied_back"] == 0 and "seconds" not in one


@pytest.mark.cuda
def test_with_a_gpu_and_no_nemo_it_times_the_stand_ins():
    done = bench("--scale", 0.02, "--rounds", 1)
    assert done.returncode == 0, done.stderr
    assert " ms" in done.stdout and "Skipped the real validation pass" in done.stdout


@pytest.mark.slow
@on_second_device
def test_on_a_device_it_times_all_three_contenders(device):
    result = offload.move("parakeet", device, rounds=2, scale=0.02)
    # The timed passes move the models again, and must not be counted.
    assert result["bytes_saved"] == pytest.approx(result["bytes_uploaded"], rel=0.1) and result["uploads"] == 3
    assert len(result["seconds"]) == 3 and all(each.low > 0 for each in result["seconds"].values())


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--rounds", "--scale"])
def test_a_bad_option_is_named_without_a_traceback(option):
    done = bench(option, 0)
    assert done.returncode != 0
    assert option in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr
