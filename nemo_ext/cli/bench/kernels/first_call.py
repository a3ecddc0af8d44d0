"""What the first call costs in a new process, with the kernel caches cold and then warm."""

import os
import subprocess
import sys
import tempfile

import torch

from nemo_ext.cli.bench.kernels.contenders import ASR_RECIPE, contenders, noise_batch
from nemo_ext.cli.measuring.timing import seconds_of


def first_call_seconds(device: torch.device) -> dict[str, float]:
    """Seconds for the first front end and SpecAugment calls together; importing NeMo is not counted."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        command = [sys.executable, "-m", __name__, str(device)]
        return {
            state: float(subprocess.run(command, env=environment, capture_output=True, check=True).stdout.split()[-1])
            for state in ("cold", "warm")
        }


def _time_first_call(device: torch.device) -> float:
    matchup, batch = contenders(device, "auto"), noise_batch(device, rows=4)
    front_end, masks = matchup.front_end(ASR_RECIPE, True), matchup.spec_augment(stock_legacy=False, our_legacy=False)
    return seconds_of(lambda: masks.ours(*front_end.ours(*batch)).cpu())


if __name__ == "__main__":
    print(_time_first_call(torch.device(sys.argv[1])))
