import json

import pytest

from nemo_ext.cli.main import main


@pytest.mark.slow
def test_bench_job_runs_each_job_on_padded_batches(corpus, tmp_path, capsys):
    small = ["--layers=1", "--width=16", "--batch-size=2", "--rounds=1", "--device=cpu", f"--manifest={corpus}"]
    jobs = ["--jobs", "ctc", "hybrid-lhotse", "transcribe"]
    assert main(["bench", "job", *small, *jobs, f"--json={tmp_path / 'job.json'}"]) == 0
    saved = json.loads((tmp_path / "job.json").read_text())
    default, bucketed, _ = saved["results"]
    assert default["padding"] > bucketed["padding"] > 0
    for result in saved["results"]:
        ratio = result["stock_seconds"]["median"] / result["our_seconds"]["median"]
        assert result["speed_up"]["median"] == pytest.approx(ratio)
    assert saved["tables"].partition("\n\n")[2] in capsys.readouterr().out
