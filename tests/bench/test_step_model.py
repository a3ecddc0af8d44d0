import json

import pytest

from nemo_ext.cli.main import main


@pytest.mark.slow
def test_the_modelled_step_has_fewer_launches_in_every_part_that_is_ours(tmp_path, capsys):
    pytest.importorskip("triton")
    assert main(["bench", "step", "--layers=2", "--rounds=1", f"--json={tmp_path / 'step.json'}"]) == 0
    saved = json.loads((tmp_path / "step.json").read_text())
    assert saved["tables"] in capsys.readouterr().out
    parts = {part["name"]: (part["stock"], part["ours"]) for part in saved["results"]}
    stock, ours = parts.pop("prediction network")
    assert stock == ours
    for name, ((stock_seconds, stock_launches, _), (seconds, launches, _)) in parts.items():
        assert seconds < stock_seconds and launches < stock_launches, name
    (*_, stock_syncs), (*_, syncs) = parts["joint and loss"]
    assert syncs == 2 < stock_syncs
