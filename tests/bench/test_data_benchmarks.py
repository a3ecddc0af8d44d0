"""The commands run and their counts are right. Speed is not asserted."""

import json

import pytest

from nemo_ext.cli.main import main

pytestmark = pytest.mark.timeout(300)


@pytest.mark.slow
def test_bench_batching_trains_each_way_and_counts_its_padding(corpus, tmp_path, capsys):
    options = ["--seeds=1", "--epochs=1", "--batch-size=4", "--planned=1000", "--device=cpu"]
    assert main(["bench", "batching", f"--manifest={corpus}", f"--json={tmp_path / 'out.json'}", *options]) == 0
    runs = json.loads((tmp_path / "out.json").read_text())["results"]["training"]
    longest, default, *bucketed = (runs[way][0] for way in ("longest", "default", "size", "duration"))
    assert longest["padding"] > default["padding"] > max(run["padding"] for run in bucketed) > 0
    # The same batches, and a model that ignores padding.
    assert longest["held_out_loss"] == pytest.approx(default["held_out_loss"], rel=0.05)
    tables = json.loads((tmp_path / "out.json").read_text())["tables"]
    assert "Padding share" in tables and "Held-out loss" in tables and tables in capsys.readouterr().out


@pytest.mark.slow
def test_bench_prefetch_times_each_case_in_each_round(corpus, tmp_path, capsys):
    options = ["--rounds=1", "--batches=1", "--device=cpu", f"--json={tmp_path / 'out.json'}"]
    assert main(["bench", "prefetch", f"--manifest={corpus}", *options]) == 0
    timings = json.loads((tmp_path / "out.json").read_text())["results"]
    tables = json.loads((tmp_path / "out.json").read_text())["tables"]
    assert "Wait hidden" in tables and tables in capsys.readouterr().out
    assert len(timings) == 5 and "NeMo" in timings[-1]["case"]
    assert all(timing[way][0] > 0 for timing in timings for way in ("step", "baseline", "prefetched"))


@pytest.mark.parametrize("command", ["batching", "prefetch"])
@pytest.mark.parametrize("option", ["--device=cuda:99", "--manifest=missing.json"])
def test_bad_input_is_named_before_any_measuring(command, option, capsys):
    assert main(["bench", command, option]) == 2
    output = capsys.readouterr()
    assert option.partition("=")[2] in output.err and not output.out
