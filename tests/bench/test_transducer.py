import json

import pytest
import torch

from nemo_ext.cli.bench.transducer import measure as transducer
from nemo_ext.cli.bench.transducer.work import Shape, Work

CPU = torch.device("cpu")


@pytest.mark.slow
def test_every_part_reports_what_it_measured(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(transducer, "_LONG_BATCH", Shape(True, 64, [2.0] * 2))
    monkeypatch.setattr(transducer, "keep_allocator_warm", lambda: None)  # it would outlast the test
    transducer.run_suite([1.5, 0.5], 1, [], "cpu", tmp_path / "results.json")
    saved = json.loads((tmp_path / "results.json").read_text())
    assert saved["tables"] in capsys.readouterr().out and saved["results"]["failures"] == []
    rows = {(row["work"], row["contender"]): row for row in saved["results"]["rows"]}
    assert len({work for work, _ in rows}) == 5 and ("TDT, 1,024 tokens", transducer.PEER) in rows
    for (work, _), row in rows.items():
        ours = rows[work, transducer.OURS]["seconds"]["median"]
        assert row["speed_up"]["median"] == pytest.approx(row["seconds"]["median"] / ours)


def test_the_peer_computes_our_loss_and_the_free_baseline_keeps_one_copy_of_the_logits():
    work = Work(Shape(True, 4000, [2.0] * 2), CPU)
    work.stock.eval()
    assert work.ours().item() == pytest.approx(work.stock_with_transformers_loss().item(), rel=1e-5)
    ours, stock = (work.measure_kept(each).size for each in (work.ours, work.stock_with_a_free_loss))
    assert 1 < stock / (work.cells * 4006 * 4) < 1.3
    assert ours < stock / 10
