import dataclasses
import re

import pytest
from nemo.collections.asr.models import ASRModel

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


def test_the_demo_does_not_write_over_a_recording(nemo_ext, corpus):
    recording = next(read_manifest(corpus)).audio
    assert "would replace an input" in nemo_ext("demo", "--manifest", corpus, "-o", recording, status=2)
