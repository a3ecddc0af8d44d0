"""Timing, counting and reporting, on work whose right answer is known."""

import json

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from nemo_ext.cli.measuring import timing
from nemo_ext.cli.measuring.report import Report, figure
from nemo_ext.cli.measuring.tally import count, count_on_meta
from nemo_ext.cli.measuring.timing import Spread, compare, take_turns
from nemo_ext.switch.timing.saved_tensors import SavedTensors


def test_ratios_are_taken_within_each_round_after_the_warm_up(monkeypatch):
    # The machine slows down, and the ratios are 2, 4 and 3. The medians' ratio would be 4.
    clock, durations = [0], iter([99, 1, 2, 1, 8, 2, 30, 10])
    monkeypatch.setattr(timing, "now", lambda device: clock[0])

    def work():
        clock[0] += next(durations)

    result = compare({"stock": work, "ours": work}, torch.device("cpu"), rounds=3, warmup=1)
    assert result["seconds"]["stock"].median == 8
    assert figure(result["speed_up"]["ours"], "×") == "3.00× (2.50 to 3.50)"
    assert result["time_ratio"]["ours"].median == pytest.approx(1 / 3)


def test_turns_can_go_back_and_forth():
    turn = iter(range(6)).__next__
    assert take_turns({"a": turn, "b": turn}, rounds=3, back_and_forth=True) == {"a": [0, 3, 4], "b": [1, 2, 5]}


def test_one_round_has_no_quartiles():
    assert figure(Spread.of([0.7967]), "ms") == "797"


def test_contenders_are_shown_as_stock_then_ours_and_ours_alone_if_stock_did_not_run():
    seconds = {"peer": Spread.of([9.0]), "ours": Spread.of([0.1, 0.2, 0.6]), "stock": Spread.of([1.5])}
    assert figure(seconds, "ms") == "1,500 → 200" and figure({"ours": 2**20}, "MiB") == "1.00"


def test_a_report_that_is_cut_short_has_saved_its_rows_and_leaves_out_what_was_not_measured(tmp_path, capsys):
    def rows():
        yield {"bytes": 3 * 2**20}
        raise KeyboardInterrupt

    report = Report(path := tmp_path / "report.json")
    report.table("whole", {"A": "{a}", "B": "{b[ours]:×}", "C": "{c}"}, [{"a": "007", "b": {"ours": 2}}, {"a": None}])
    with pytest.raises(KeyboardInterrupt):
        report.table("cut", {"MiB": "{bytes:MiB}"}, rows())
    saved, printed = json.loads(path.read_text()), capsys.readouterr()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in saved["tables"].splitlines()]
    assert [cells[0], *cells[2:]] == [["A", "B"], ["007", "2.00×"], ["", ""]] and saved["tables"] in printed.out
    assert saved["results"]["cut"] == [{"bytes": 3 * 2**20}] and "MiB: 3.00" in printed.err


def test_on_meta_only_the_devices_launches_bytes_and_syncs_count():
    values, on_host = torch.empty(100, device="meta"), torch.ones(3)
    counts = count_on_meta(lambda: (values.view(10, 10) + int((on_host + 1).sum())).sum().item())
    assert (counts.launches, counts.bytes_written, counts.host_syncs) == (2, 404, 1)


def test_each_way_of_reading_a_tensor_counts_as_a_sync_and_a_view_allocates_nothing():
    values, mask = torch.arange(4.0), torch.ones(4, dtype=torch.bool)
    reads = (values[0].item, lambda: values.tolist(), values.nonzero, lambda: values[mask], lambda: bool(mask.any()))
    assert [count(read).host_syncs for read in reads] == [1] * 5
    assert count(lambda: torch.rand(1).item()).host_syncs == 0
    assert count(lambda: (values + 1).view(2, 2).mul_(2)).bytes_allocated == 16


def test_flops_equal_torchs_count_of_the_same_attention_as_plain_products():
    weights = torch.ones(2, 3, 5, 4, requires_grad=True)

    def work():
        values = weights @ weights.mT @ weights
        torch.nn.functional.scaled_dot_product_attention(weights, weights, values).sum().backward()

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    assert count(work).flops == counter.get_total_flops()


def test_saved_tensors_count_once_and_only_while_their_graph_lives():
    weight = torch.ones(100, requires_grad=True)
    with (saved := SavedTensors()):
        weight.exp()
        loss = (weight.exp() ** 2 * weight).sum()  # It saves the exponential twice, its square, and the weight.
    assert saved.bytes_alive(besides=[weight]) == 800
    loss.backward()
    assert saved.bytes_alive(besides=[]) == 0
