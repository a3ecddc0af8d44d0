import dataclasses
import json
import re

import pytest
import torch
from nemo.collections.asr.models import ASRModel

from nemo_ext.cli.bench.kernels.contenders import ASR_RECIPE, AgainstReference, noise_batch, tts_recipe
from nemo_ext.cli.bench.kernels.launch_counts import count_steps
from nemo_ext.cli.measuring.counts import Counts, count
from nemo_ext.training.manifests.manifest import read_manifest, write_manifest


@pytest.mark.slow
def test_the_demo_trains_both_ways_on_a_users_speech_in_any_script(nemo_ext, corpus, tmp_path):
    utterances = [dataclasses.replace(each, text="Да 二") for each in read_manifest(corpus)]
    files = ["-o", tmp_path / "m.nemo", "--plot", tmp_path / "losses.png"]
    output = nemo_ext("demo", "--manifest", write_manifest(tmp_path / "m.json", utterances), "--epochs", 1, *files)
    assert "WER on 3 held-out utterances" in output and re.search(r"A step was .*×", output)
    losses = re.findall(r"Loss, steps [^|]*\| (\S+) +\| (\S+)", output)
    assert len(losses) == 3 and all(float(ours) == pytest.approx(float(stock), rel=0.01) for stock, ours in losses)
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")
    assert set(ASRModel.restore_from(tmp_path / "m.nemo").decoder.vocabulary) == set("Да 二")


@pytest.mark.slow
def test_the_benchmark_prints_and_saves_the_same_ratios(nemo_ext, tmp_path):
    skipped = ["--skip", "compile", "first-call", "step"]
    output = nemo_ext("bench", "--rows", 1, "--rounds", 1, "--threads", 1, "--json", tmp_path / "b.json", *skipped)
    results = json.loads((tmp_path / "b.json").read_text())["results"]
    first = results["timings"][0]
    assert first["speed_up"]["median"] == pytest.approx(
        first["peer_seconds"]["median"] / first["our_seconds"]["median"]
    )
    for timing in results["timings"]:
        assert re.search(rf"\| {timing['work']} +\| {timing['peer']} .* {timing['speed_up']['median']:.2f}×", output)
    assert results["baseline"] == "stock NeMo" and {"tenfold_cost", "peak_extra_bytes", "counts"} <= results.keys()


def test_the_counter_sees_launches_bytes_and_syncs():
    values = torch.empty(100, device="meta")
    assert count(lambda: (values.view(10, 10) + 1).sum().item()) == Counts(launches=2, bytes_written=404, host_syncs=1)


def test_the_triton_backend_stays_within_its_launch_and_byte_budgets():
    counts = {name: sides for name, *sides in count_steps()}
    assert all(ours.launches <= 6 and ours.host_syncs == 0 for _, ours in counts.values())
    stock, ours = counts["Front end"]
    assert ours.bytes_written <= stock.bytes_written / 4 and stock.host_syncs == 1


@pytest.mark.parametrize("recipe", [ASR_RECIPE, tts_recipe(1024)])
def test_without_nemo_both_contenders_do_the_same_work(recipe):
    pair, batch = (
        AgainstReference(torch.device("cpu"), "numba").front_end(recipe, False),
        noise_batch("cpu", rows=2, seconds=1),
    )
    torch.testing.assert_close(pair.ours(*batch), pair.baseline(*batch), atol=2e-3, rtol=0)


def test_the_demo_does_not_write_over_a_recording(nemo_ext, corpus):
    recording = next(read_manifest(corpus)).audio
    assert "would replace an input" in nemo_ext("demo", "--manifest", corpus, "-o", recording, status=2)
