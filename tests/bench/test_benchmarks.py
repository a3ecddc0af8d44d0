"""Each benchmark runs, saves what it prints, and gets its counts right. Speed is not asserted."""

import json

import pytest
import torch

from nemo_ext.cli.bench.encoder import PARTS
from nemo_ext.cli.bench.encoder import models as encoder_models
from nemo_ext.cli.bench.encoder.measure import matrix_products_of
from nemo_ext.cli.bench.kernels.contenders import ASR_RECIPE, AgainstReference, noise_batch, tts_recipe
from nemo_ext.cli.bench.kernels.measure import count_steps
from nemo_ext.cli.bench.transducer import measure as transducer
from nemo_ext.cli.bench.transducer.work import Shape, Work
from nemo_ext.cli.main import main
from nemo_ext.cli.measuring import timing
from nemo_ext.cli.measuring.memory import PeakMemory
from nemo_ext.cli.measuring.tally import count
from nemo_ext.switch import choices
from nemo_ext.switch.timing import measure as switch_timing

pytestmark = pytest.mark.timeout(300)
CPU = torch.device("cpu")


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch, set_threads):
    """Runs a benchmark, and returns its results and its tables. A peak that a warm heap would inflate is an error."""

    def refuse(*_):
        raise AssertionError("a peak is measured after the allocator was warmed")

    def pretend_to_warm():
        monkeypatch.setattr(PeakMemory, "__init__", refuse)
        return True

    monkeypatch.setattr(timing, "keep_allocator_warm", pretend_to_warm)

    def run(command, *words):
        assert main(["bench", *command.split(), *words, f"--json={tmp_path / 'out.json'}"]) == 0
        saved = json.loads((tmp_path / "out.json").read_text())
        assert saved["tables"] in capsys.readouterr().out and "cannot be measured" not in saved["tables"]
        return saved["results"], saved["tables"]

    return run


@pytest.mark.slow
def test_encoder_runs_every_part(bench, monkeypatch):
    for name, value in {"feat_in": 16, "d_model": 16, "n_heads": 2, "subsampling_conv_channels": 8}.items():
        monkeypatch.setitem(encoder_models.FAST_CONFORMER_LARGE, name, value)
    monkeypatch.delitem(encoder_models.SECONDS, "full")
    monkeypatch.setattr(encoder_models, "GPU_SECONDS", {"two rows": (3.0, 1.0)})
    results, tables = bench("encoder --layers 1 --rounds 1 --threads 1 --minutes 1 --skip compile --only", *PARTS)
    training, inference = (row["speed_up"].keys() for row in results["timings"])
    assert training == {"ours", "sdpa", "recompute", "limit"} and inference == {"ours", "sdpa"}
    flops = results["counts"][0]["flops"]
    assert flops["ours"] < flops["recompute"] < flops["stock"]
    assert 0 < results["sortformer"]["kept_share"]["ours"] < 1
    assert [row["minutes"] for row in results["long"]] == [0.1, 1]
    assert "Modelled, not measured" in tables and "| two rows" in tables


def test_the_limit_repeats_a_steady_steps_products_and_not_the_checks_of_its_first():
    matrix, calls = torch.ones(4, 4), iter([5, 2, 2])

    def step():
        for _ in range(next(calls)):
            (matrix @ matrix).relu()

    counts = count(matrix_products_of(step))
    assert (counts.launches, counts.flops) == (2, 2 * 2 * 4**3)


@pytest.mark.slow
def test_job_times_padded_batches_and_never_the_switchs_own_timing(bench, corpus, monkeypatch):
    monkeypatch.setattr(choices, "BY_NAME_ONLY", set(choices.BY_NAME_ONLY) - {"timing"})  # The suite turns it off.
    timed = []
    monkeypatch.setattr(switch_timing, "fitting_rows", lambda *call: timed.append(call))
    small = f"--layers=1 --width=16 --batch-size=2 --rounds=1 --device=cpu --manifest={corpus}"
    results, tables = bench(f"job {small} --jobs ctc hybrid-lhotse transcribe")
    default, bucketed, _ = results["jobs"]
    assert default["padding"] > bucketed["padding"] > 0 and tables.count("×") == 3 and not timed


@pytest.mark.slow
def test_the_modelled_step_has_fewer_launches_in_every_part_that_is_ours(bench):
    pytest.importorskip("triton")
    parts = {row["part"]: row for row in bench("step --layers=2 --rounds=1")[0]["parts"]}
    assert parts.pop("prediction network")["speed_up"] == 1
    assert [name for name, row in parts.items() if row["speed_up"] <= 1 or row["share"]["launches"] >= 1] == []
    assert parts["joint and loss"]["ours"]["host_syncs"] == 2 < parts["joint and loss"]["stock"]["host_syncs"]


@pytest.mark.slow
def test_transducer_runs_every_part(bench, monkeypatch):
    monkeypatch.setattr(transducer, "_LONG_BATCH", Shape(True, 64, [2.0] * 2))
    results, tables = bench("transducer --device cpu --seconds 1.5 0.5")
    assert len(results["timings"]) == 5 and "Over transformers' loss" in tables and "Did not run" not in tables


def test_the_transducers_peer_computes_our_loss_and_the_free_baseline_keeps_one_copy_of_the_logits():
    work = Work(Shape(True, 4000, [2.0] * 2), CPU)
    work.stock.eval()
    assert work.ours().item() == pytest.approx(work.stock_with_transformers_loss().item(), rel=1e-5)
    (ours, share), (stock, _) = map(work.bytes_kept_and_share_of_cells, (work.ours, work.stock_with_a_free_loss))
    assert 0 < share < 1
    assert 1 < stock / (work.cells * 4006 * 4) < 1.3
    assert ours < stock / 10


@pytest.mark.slow
def test_kernels_is_the_default_benchmark(bench):
    results, tables = bench("--rows 1 --rounds 1 --threads 1 --skip compile first-call")
    assert "Baseline: stock NeMo" in tables and results.keys() == {"timings", "scaling", "memory", "counts"}
    assert all(f"{row['work']} " in tables for row in results["timings"]) and "Training step" in tables


def test_the_triton_backend_stays_within_its_launch_and_byte_budgets():
    counts = {row["work"]: row for row in count_steps()}
    assert all(row["ours"].host_syncs == 0 for row in counts.values())
    assert all(counts[work]["ours"].launches <= 6 for work in ("Front end", "Normalizer", "SpecAugment"))
    stock, ours = counts["Front end"]["stock"], counts["Front end"]["ours"]
    assert ours.bytes_written <= stock.bytes_written / 4 and stock.host_syncs == 1


@pytest.mark.parametrize("recipe", [ASR_RECIPE, tts_recipe(1024)])
def test_without_nemo_both_contenders_do_the_same_work(recipe):
    pair, batch = AgainstReference(CPU, "numba").front_end(recipe, False), noise_batch(CPU, rows=2, seconds=1)
    torch.testing.assert_close(pair.ours(*batch), pair.baseline(*batch), atol=2e-3, rtol=0)


@pytest.mark.slow
def test_batching_trains_each_way_and_counts_its_padding(bench, corpus):
    results, tables = bench(f"batching --manifest={corpus} --seeds=1 --epochs=1 --batch-size=4 --planned=1000")
    runs = {row["way"]: row["runs"][0] for row in results["training"]}
    longest, default, *bucketed = (runs[way] for way in ("longest", "default", "size", "duration"))
    assert longest["padding"] > default["padding"] > max(run["padding"] for run in bucketed) > 0
    # The same batches, and a model that ignores padding.
    assert longest["held_out_loss"] == pytest.approx(default["held_out_loss"], rel=0.05)
    assert "Common Voice" in tables and "Held-out loss" in tables


@pytest.mark.slow
def test_prefetch_times_each_case(bench, corpus):
    results, tables = bench(f"prefetch --manifest={corpus} --rounds=1 --batches=1 --device=cpu")
    assert len(results["timings"]) == 5 and "Wait hidden" in tables and "NeMo's loader" in tables


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("batching --device=cuda:99", "cuda:99"),
        ("prefetch --manifest=missing.json", "missing.json"),
        ("prefetch --synthetic-only --manifest={corpus}", "--synthetic-only"),
        ("batching --manifest={corpus} --json={corpus}", "would replace an input"),
        ("transducer --json=missing/out.json", "missing"),
        ("encoder --only inference recompute", "recompute"),
        ("encoder --only sortformer --model 0.6b", "--model"),
    ],
)
def test_bad_input_is_named_before_any_measuring(command, named, corpus, capsys):
    assert main(["bench", *command.format(corpus=corpus).split()]) == 2
    output = capsys.readouterr()
    assert named in output.err and not output.out
