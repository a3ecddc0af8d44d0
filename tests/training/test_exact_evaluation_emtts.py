"""Losses against stock on the whole set as one batch; scores against the files that stock writes for each utterance."""

import functools
import json
import statistics

import pytest

from nemo_ext import ExactEvaluation, OffloadedEasyMagpieTTSModel, Prefetch
from nemo_ext.errors import InputError
from tests.support import tiny_emtts
from tests.support.emtts_sets import emtts_data, emtts_shar_data, with_phonemes, write_emtts_manifest, write_emtts_shar
from tests.support.evaluation_sets import read_entries
from tests.support.ranks import launched_once
from tests.support.tiny_asr import make_trainer

pytestmark = [pytest.mark.timeout(400), pytest.mark.xdist_group("exact_evaluation_emtts")]

# At batch size 8 on two ranks: rank 0 has English and Chinese, and rank 1 has German and a dummy.
LANGUAGES = ["en"] * 8 + ["de"] * 8 + ["zh"]


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    manifest = write_emtts_manifest(tmp_path_factory.mktemp("emtts"), LANGUAGES)
    write_emtts_shar(manifest)
    return manifest


def validate(trainer, loader=None, kind=tiny_emtts.Stock, **options):
    trainer.validate(tiny_emtts.build_model(kind, trainer=trainer, **options), loader, verbose=False)
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


def prebatched():
    return tiny_emtts.loader([tiny_emtts.make_batch(seed, rows=rows) for seed, rows in enumerate([8, 8, 8, 1, 3])])


def run_all(world_size, manifest):
    def trainer(*callbacks, **options):
        folder = manifest.parent / f"ranks{world_size}"
        return make_trainer(world_size, [ExactEvaluation(), *callbacks], default_root_dir=folder, **options)

    scoring = {"run_val_inference": True, "use_multilingual_asr": True}
    losses = {"validation_ds": emtts_data(manifest, 3), **with_phonemes(manifest)}
    return {
        "scores": validate(trainer(use_distributed_sampler=False), validation_ds=emtts_data(manifest, 8), **scoring),
        "stock model": validate(trainer(Prefetch()), **losses),
        "subclass": validate(trainer(), kind=OffloadedEasyMagpieTTSModel, **losses),
        "shar": validate(trainer(), validation_ds=emtts_shar_data(manifest, 3)),
        "prebatched": validate(trainer(), prebatched()),
        "prebatched, unsharded": validate(trainer(use_distributed_sampler=False), prebatched()),
    }


@pytest.fixture(scope="module")
def results(manifest):
    return launched_once(run_all, manifest)


@pytest.fixture(scope="module")
def whole_set(manifest):
    return validate(make_trainer(), validation_ds=emtts_data(manifest, len(LANGUAGES)), **with_phonemes(manifest))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stock model", "subclass"])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_losses_equal_those_of_the_whole_set_as_one_batch(results, whole_set, world_size, name):
    assert {"val_loss", "val/codebook_loss", "val/phoneme_loss"} <= whole_set.keys()
    for rank in results(world_size):
        assert rank[name] == pytest.approx(whole_set, rel=1e-5)


@pytest.mark.slow
def test_losses_on_an_endless_shar_stream_equal_those_of_one_pass_as_one_batch(results, manifest):
    expected = validate(make_trainer(), validation_ds=emtts_shar_data(manifest, len(LANGUAGES), force_finite=True))
    for world_size in (1, 2, 3):
        assert results(world_size)[-1]["shar"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prebatched", "prebatched, unsharded"])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_a_dataset_of_whole_batches_is_weighted_by_frames(results, world_size, name):
    expected = _mean_over_frames()
    for rank in results(world_size):
        assert rank[name]["val_loss"] == pytest.approx(expected, rel=1e-5)


@functools.cache
def _mean_over_frames():
    model, total, frames = tiny_emtts.build_model().eval(), 0.0, 0
    for batch in prebatched():
        output = model.process_batch(**{key: value for key, value in batch.items() if key != "raw_texts"}, mode="val")
        total += output.loss.item() * int(output.audio_codes_lens_target.sum())
        frames += int(output.audio_codes_lens_target.sum())
    return total / frames


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_scores_are_the_mean_over_utterances_overall_and_for_each_language(results, manifest, world_size):
    ranks = results(world_size)
    scored = {}
    for path in sorted((manifest.parent / f"ranks{world_size}").rglob("*_metrics.json")):
        scores = json.loads(path.read_text())
        scored.setdefault(scores["gt_transcript"], scores)  # A dummy repeats an utterance of a lower rank.
    languages = {entry["text"]: entry["language"] for entry in read_entries(manifest)}
    assert scored.keys() == languages.keys()
    assert len({scores["cer"] for scores in scored.values()}) > 2

    def mean(score, language=None):
        return statistics.fmean(scored[text][score] for text in scored if language in (None, languages[text]))

    expected = {f"val/{score}": mean(score) for score in ("cer", "wer", "ssim")}
    expected |= {f"val/{score}_lang_{code}": mean(score, code) for score in ("cer", "wer") for code in LANGUAGES}
    for rank in ranks:
        reported = {name: value for name, value in rank["scores"].items() if "loss" not in name}
        assert reported == pytest.approx(expected, rel=1e-6)


def test_the_test_stage_is_refused():
    model = tiny_emtts.build_model()
    model.test_step = lambda batch, batch_idx: None
    with pytest.raises(InputError, match="only in validation"):
        make_trainer(1, [ExactEvaluation()]).test(model, prebatched())
