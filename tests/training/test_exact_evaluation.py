"""The oracle is stock NeMo on one rank: with batch size 1, or the whole set as one batch for a mean over tokens."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from torch.utils.data import DataLoader, WeightedRandomSampler

from nemo_ext import ExactEvaluation, Prefetch
from nemo_ext.errors import InputError
from tests.support.evaluation_sets import SHARDS, UTTERANCES, read_entries, write_entries, write_sets
from tests.support.ranks import free_port, launched_once, on_ranks
from tests.support.tiny_asr import INTER_CTC, build_model, data, make_trainer

pytestmark = [pytest.mark.timeout(400), pytest.mark.xdist_group("exact_evaluation")]

LHOTSE = {"use_lhotse": True}
TARRED = {
    "manifest_filepath": "{sets}/tarred/members.json",
    "tarred_audio_filepaths": f"{{sets}}/tarred/audio__OP_0..{SHARDS - 1}_CL_.tar",
    "is_tarred": True,
}
SOME_SHARDS = {**TARRED, "tarred_audio_filepaths": "{sets}/tarred/audio__OP_0..1_CL_.tar"}
CUT = {**TARRED, "tarred_audio_filepaths": f"{{sets}}/cut/audio__OP_0..{SHARDS - 1}_CL_.tar"}
CANARY = {**LHOTSE, "lang_field": "target_lang"}


@dataclass
class Case:
    family: str = "ctc"
    manifests: tuple = ("all",)
    batch_size: int | None = 4
    model: dict = field(default_factory=dict)
    loader: dict = field(default_factory=dict)
    trainer: dict = field(default_factory=dict)
    stage: str = "validate"
    by_tokens: bool = False
    prefetch: bool = False


CASES = {
    "ctc": Case(),
    "batch size 1": Case(batch_size=1, manifests=("first5",)),
    "fewer utterances than ranks": Case(manifests=("first1",)),
    "test stage": Case(stage="test", batch_size=3),
    "several sets": Case(manifests=("first5", "all", "first2"), prefetch=True),
    "several test sets": Case(manifests=("first2", "first5"), stage="test"),
    "drop_last and shuffle": Case(loader={"drop_last": True, "shuffle": True, "num_workers": 1}, prefetch=True),
    "semi-sorted": Case(loader={"use_semi_sorted_batching": True, "drop_last": False}),
    "no distributed sampler": Case(trainer={"use_distributed_sampler": False}),
    "ctc by tokens": Case(model={"ctc_reduction": "mean_volume", **INTER_CTC}, by_tokens=True),
    "an empty transcript": Case("ctc", ("silence",), 1, {"ctc_reduction": "mean_volume"}, by_tokens=True),
    "ctc summed": Case(model={"ctc_reduction": "sum"}),
    "ctc mean": Case(model={"ctc_reduction": "mean"}),
    "rnnt": Case("rnnt", ("first5",), 2),
    "rnnt by tokens": Case("fused", ("first5",), 3, {"rnnt_reduction": "mean_volume"}, by_tokens=True),
    "fused": Case("fused", ("first5",), 3),
    "tdt": Case("tdt"),
    "hybrid": Case("hybrid", ("first5",), 3, INTER_CTC, stage="test"),
    "hybrid, half by tokens": Case(
        "hybrid", ("first5",), 2, {"rnnt_reduction": "mean_volume", **INTER_CTC}, by_tokens=True
    ),
    "canary": Case("canary", ("canary",), 2, loader=CANARY, by_tokens=True),
    "canary without prompt loss": Case(
        "canary", ("canary",), 3, {"use_loss_mask_for_prompt": True}, CANARY, stage="test", by_tokens=True
    ),
    "lhotse by duration": Case(batch_size=None, loader={**LHOTSE, "batch_duration": 4}),
    "lhotse, one utterance": Case(manifests=("first1",), loader=LHOTSE),
    "lhotse buckets": Case(
        loader={**LHOTSE, "use_bucketing": True, "num_buckets": 3, "shuffle": True, "drop_last": True}
    ),
    "lhotse iterable": Case(loader={**LHOTSE, "force_iterable_dataset": True, "num_workers": 2}, prefetch=True),
    "lhotse tarred, endless": Case(loader={**LHOTSE, **TARRED, "shuffle": True}),
    "lhotse shar, endless": Case(loader={**LHOTSE, "shar_path": "{sets}/shar", "num_workers": 1}),
    "tarred, replicated": Case(loader={**TARRED, "tarred_shard_strategy": "replicate", "num_workers": 2}),
}
LIMITED = {"manifest": Case(batch_size=2), "lhotse": Case(batch_size=2, loader=LHOTSE)}


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = write_sets(tmp_path_factory.mktemp("sets"))
    shard = shutil.copytree(folder / "tarred", folder / "cut") / "audio_1.tar"
    with tarfile.open(shard) as archive:
        os.truncate(shard, archive.getmembers()[1].offset)
    return folder


def evaluate(case, sets, world_size, callbacks):
    options = {"use_distributed_sampler": "use_lhotse" not in case.loader, **case.trainer}
    trainer = make_trainer(world_size, callbacks, **options)
    manifests = [sets / f"{name}.json" for name in case.manifests]
    section = data(manifests if len(manifests) > 1 else manifests[0], case.batch_size)
    section |= {key: value.format(sets=sets) if isinstance(value, str) else value for key, value in case.loader.items()}
    options = {"test_ds" if case.stage == "test" else "validation_ds": section, **case.model}
    model = build_model(case.family, trainer, tokenizers=sets / "tokenizers", **options)
    if case.family == "canary":
        model.load_state_dict(torch.load(sets / "canary.pt"))
    getattr(trainer, case.stage)(model, verbose=False)
    return {name: float(value) for name, value in trainer.callback_metrics.items() if "global_step" not in name}


def truth(case, sets, manifests=None):
    loader = CANARY if case.family == "canary" else {}
    run = functools.partial(Case, case.family, manifests or case.manifests, model=case.model, stage=case.stage)
    metrics = evaluate(run(batch_size=1, loader=loader), sets, 1, [])
    if case.by_tokens:
        whole = evaluate(run(batch_size=UTTERANCES, loader=loader), sets, 1, [])
        metrics |= {name: value for name, value in whole.items() if "loss" in name}
    return metrics


def assert_exact(metrics, expected):
    assert metrics.keys() == expected.keys()
    assert expected and all(expected.values())
    for name, value in expected.items():
        assert metrics[name] == (pytest.approx(value, rel=1e-4) if "wer" not in name else value), name


def run_all(world_size, sets):
    results = {}
    for name, case in CASES.items():
        callbacks = [Prefetch(), ExactEvaluation()] if case.prefetch else [ExactEvaluation()]
        results[name] = evaluate(case, sets, world_size, callbacks)
    for name, case in LIMITED.items():
        limited = Case(**{**vars(case), "trainer": {"limit_val_batches": 2}})
        results["limited", name] = evaluate(limited, sets, world_size, [ExactEvaluation()])
    partial_sets = {"some shards": SOME_SHARDS, "cut": {**LHOTSE, **CUT}} if world_size < 3 else {}
    for name, loader in {"scattered": TARRED, **partial_sets}.items():
        try:
            results[name] = evaluate(Case(loader=loader), sets, world_size, [ExactEvaluation()])
        except InputError as error:
            results[name] = str(error)
    results["stock"] = evaluate(CASES["ctc"], sets, world_size, [])
    results["fit"] = fit_with_monitors(world_size, sets)
    return results


def fit_with_monitors(world_size, sets):
    checkpoint, stopping = ModelCheckpoint(Path.cwd() / "fit", monitor="val_wer"), EarlyStopping("val_loss")
    options = {"enable_checkpointing": True, "num_sanity_val_steps": 1}
    trainer = make_trainer(world_size, [checkpoint, stopping, ExactEvaluation()], **options)
    sections = {"train_ds": data(sets / "first6.json", 2), "validation_ds": data(sets / "all.json", 4)}
    model = build_model("ctc", trainer, **sections)
    trainer.fit(model)
    return {"val_wer": float(checkpoint.best_model_score), "val_loss": float(stopping.best_score)}, model.state_dict()


@pytest.fixture(scope="module")
def results(sets):
    return launched_once(run_all, sets)


@pytest.fixture(scope="module")
def truths(sets):
    return functools.cache(lambda name: truth(CASES[name], sets))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_every_rank_reports_the_true_metrics_under_nemos_names(results, truths, world_size, name):
    for rank in results(world_size):
        assert_exact(rank[name], truths(name))


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_stock_misses_the_loss_on_the_same_data(results, truths, world_size):
    assert results(world_size)[0]["stock"]["val_loss"] != pytest.approx(truths("ctc")["val_loss"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", LIMITED)
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_limit_val_batches_is_exact_over_the_first_utterances(results, sets, world_size, name):
    expected = truth(LIMITED[name], sets, (f"first{2 * 2 * world_size}",))
    assert_exact(results(world_size)[0]["limited", name], expected)


@pytest.mark.slow
def test_scattered_tar_shards_are_exact_or_refused_when_nemo_drops_one(results, truths):
    assert_exact(results(2)[1]["scattered"], truths("ctc"))
    for rank in results(3):
        assert "audio_3.tar, which is left of 4 shards on 3 ranks" in rank["scattered"]


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2])
def test_the_shards_that_a_section_names_are_scored_if_they_are_whole(results, sets, world_size):
    entries = [entry for index, entry in enumerate(read_entries(sets / "all.json")) if index % SHARDS < 2]
    write_entries(sets / "two_shards.json", entries)
    assert_exact(results(world_size)[0]["some shards"], truth(Case(), sets, ("two_shards",)))
    for rank in results(world_size):
        assert "cut/audio_1.tar lacks 3 of its 4 rows" in rank["cut"]


IN_INFERENCE_MODE = ("ctc by tokens", "several sets", "fused", "canary", "lhotse iterable", "tarred, replicated")


def run_in_inference_mode(world_size, sets, accelerator):
    results, modes = {}, set()
    spy = LambdaCallback(on_validation_batch_end=lambda *_: modes.add(torch.is_inference_mode_enabled()))
    for name in IN_INFERENCE_MODE:
        case = replace(CASES[name], trainer={"accelerator": accelerator})
        # Lightning gives up inference mode when it sees Gloo, and keeps it under NCCL.
        with mock.patch("lightning.pytorch.loops.utilities._distributed_is_initialized", return_value=False):
            results[name] = evaluate(case, sets, world_size, [Prefetch(), ExactEvaluation(), spy])
    return results, modes


@pytest.mark.slow
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_two_ranks_in_inference_mode_report_the_true_metrics(sets, truths, accelerator):
    if accelerator == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for results, modes in on_ranks(2, run_in_inference_mode, sets, accelerator):
        assert modes == {True}
        for name, metrics in results.items():
            assert_exact(metrics, truths(name))


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_checkpointing_and_early_stopping_see_the_true_metrics(results, sets, world_size):
    monitored, weights = results(world_size)[0]["fit"]
    trainer = make_trainer()
    model = build_model("ctc", trainer, validation_ds=data(sets / "all.json", 1))
    model.load_state_dict(weights)
    (stock,) = trainer.validate(model, verbose=False)
    assert_exact(monitored, {name: stock[name] for name in monitored})


@pytest.mark.slow
def test_two_nodes_under_torchrun_report_the_true_metrics(sets, truths, tmp_path):
    script = tmp_path / "node.py"
    script.write_text(
        "import json, sys\n"
        "from pathlib import Path\n"
        "from tests.training.test_exact_evaluation import Case, evaluate\n"
        "case = Case(trainer={'num_nodes': 2, 'strategy': 'ddp'})\n"
        "Path(sys.argv[2]).write_text(json.dumps(evaluate(case, Path(sys.argv[1]), 1, [])))\n"
    )
    (tmp_path / "callbacks.yaml").write_text("- _target_: nemo.collections.ext.ExactEvaluation\n")
    environment = os.environ | {
        "NEMO_EXT_CALLBACKS": str(tmp_path / "callbacks.yaml"),
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    outputs = [tmp_path / f"node{node}.json" for node in range(2)]
    nodes = [
        subprocess.Popen([*launch, f"--node-rank={node}", script, sets, output], env=environment, cwd=tmp_path)
        for node, output in enumerate(outputs)
    ]
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    for output in outputs:
        assert_exact(json.loads(output.read_text()), truths("ctc"))


@pytest.mark.parametrize("loader", [{}, LHOTSE])
def test_batches_go_from_longest_to_shortest_at_the_loaders_own_size(sets, loader):
    lengths = []
    spy = LambdaCallback(
        on_validation_batch_start=lambda trainer, model, batch, index: lengths.append(batch[1].tolist())
    )
    evaluate(Case(batch_size=5, loader=loader), sets, 1, [ExactEvaluation(), spy])
    assert list(map(len, lengths)) == [5, 5, 5, 2]
    flat = [length for batch in lengths for length in batch]
    assert flat == sorted(flat, reverse=True)


def test_training_is_unchanged(sets):
    def weights(callbacks):
        trainer = make_trainer(1, callbacks, max_epochs=2, num_sanity_val_steps=1)
        sections = {
            "train_ds": data(sets / "first6.json", 2, shuffle=True),
            "validation_ds": data(sets / "all.json", 4),
        }
        model = build_model("ctc", trainer, ctc_reduction="mean_volume", encoder={"dropout": 0.1}, **sections)
        trainer.fit(model)
        return model.state_dict()

    torch.testing.assert_close(weights([ExactEvaluation()]), weights([]), rtol=0, atol=0)


def test_validation_repeated_after_a_resume_covers_the_whole_set(sets, tmp_path):
    def losses(checkpoint):
        seen = []
        record = LambdaCallback(on_validation_end=lambda trainer, _: seen.append(trainer.callback_metrics["val_loss"]))
        saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
        trainer = make_trainer(1, [ExactEvaluation(), record, saving], enable_checkpointing=True, val_check_interval=2)
        sections = {"train_ds": data(sets / "first6.json", 2), "validation_ds": data(sets / "all.json", 4)}
        trainer.fit(build_model("ctc", trainer, **sections), ckpt_path=checkpoint)
        return seen

    (first,) = losses(None)
    assert losses(tmp_path / "step=2.ckpt") == [first]


@pytest.mark.parametrize(
    ("loader", "reason"),
    [
        ({"is_concat": True, "concat_sampling_technique": "temperature"}, "draw utterances at random"),
        ({**LHOTSE, **TARRED, "slice_length": 2}, "slice_length"),
    ],
)
def test_a_loader_that_samples_is_refused_before_the_first_training_step(sets, loader, reason):
    section = data(sets / "all.json", 4) | {
        k: v.format(sets=sets) if isinstance(v, str) else v for k, v in loader.items()
    }
    trainer = make_trainer(1, [ExactEvaluation()], check_val_every_n_epoch=5, max_epochs=5)
    model = build_model("ctc", trainer, train_ds=data(sets / "first2.json", 2))
    if "is_concat" in loader:
        section["manifest_filepath"] = [section["manifest_filepath"]] * 2
    model.setup_validation_data(section)
    with pytest.raises(InputError, match=reason):
        trainer.fit(model)
    assert trainer.global_step == 0


def test_a_weighted_sampler_is_refused(sets):
    model = build_model("ctc", validation_ds=data(sets / "all.json", 4))
    stock = model.val_dataloader()
    loader = DataLoader(stock.dataset, 4, sampler=WeightedRandomSampler([1, 1], 8), collate_fn=stock.collate_fn)
    with pytest.raises(InputError, match="WeightedRandomSampler may repeat"):
        make_trainer(1, [ExactEvaluation()]).validate(model, loader)


def test_an_unknown_model_is_refused_by_name():
    with pytest.raises(InputError, match="but not of BoringModel"):
        make_trainer(1, [ExactEvaluation()]).fit(BoringModel())


def test_an_unknown_step_output_is_refused_and_the_model_left_as_it_was(sets):
    trainer = make_trainer(1, [ExactEvaluation()])
    model = build_model("ctc", trainer, validation_ds=data(sets / "all.json", 4), ctc_reduction="mean_volume")
    stock_pass = model.validation_pass
    model.validation_pass = lambda *args: {**stock_pass(*args), "val_latency": torch.tensor(1.0)}
    with pytest.raises(InputError, match="val_latency"):
        trainer.validate(model)
    assert model.loss.config_reduction == "mean_volume"
    assert "_prepare_dataloader" not in vars(trainer._data_connector)


@pytest.mark.cuda
def test_tdt_loss_is_exact_on_a_gpu(sets):
    options = {"model": {"compute_eval_loss": True}, "trainer": {"accelerator": "cuda"}}
    expected = evaluate(Case("tdt", batch_size=1, **options), sets, 1, [])
    assert_exact(evaluate(Case("tdt", **options), sets, 1, [ExactEvaluation(), Prefetch()]), expected)
