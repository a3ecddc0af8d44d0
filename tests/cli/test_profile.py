"""`nemo-ext profile` on real models."""

import re
import shlex
import tarfile

import pytest
import scipy.signal
import soundfile
import torch
import yaml
from nemo.collections.asr.models import EncDecCTCModel
from omegaconf import OmegaConf

from nemo_ext.cli.profile.step_clock import INFERENCE_PHASES, TRAINING_PHASES
from nemo_ext.files import recipe_path
from nemo_ext.training.manifests.manifest import Utterance, read_manifest, write_manifest
from tests.support import tiny_asr
from tests.support.evaluation_sets import read_entries, write_entries
from tests.support.small_model import RECIPE, TINY, small_model

pytestmark = pytest.mark.slow

QUICK = ["--steps", 2, "--rounds", 1]
MODULES = ["stock", "+ front_end", "+ spec_augment", "+ encoder", "+ optimizer"]


def row(output, name):
    return [cell.strip() for cell in re.search(rf"\| {name} +\|(.*)\|", output)[1].split("|")]


def figures(output, name):
    return [float(cell.rstrip("×")) for cell in row(output, name) if cell]


def mebibytes(cell):
    number, unit = cell.split()
    return float(number) * {"KiB": 2**-10, "MiB": 1, "GiB": 2**10}[unit]


def test_a_recipe_is_profiled_in_every_phase_with_its_true_padding(nemo_ext, corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("NEMO_EXT", "no_such_feature")
    monkeypatch.setenv("NEMO_EXT_CALLBACKS", "no such file")
    one_batch = [f"model.train_ds.manifest_filepath={corpus}", "model.train_ds.batch_size=24"]
    output = nemo_ext("profile", RECIPE, *TINY, *one_batch, "--steps", 1, "--rounds", 2, "--plot", tmp_path / "p.png")
    assert row(output, "ms a step") == [*MODULES, "+ bucketing*"]
    durations = [utterance.duration for utterance in read_manifest(corpus)]
    assert row(output, "padding") == [f"{1 - sum(durations) / (24 * max(durations)):.0%}"] * 6
    phases = {phase: figures(output, phase)[0] for phase in TRAINING_PHASES}
    assert all(phases[phase] for phase in ("front end", "encoder", "decoder and joint", "loss", "optimizer"))
    assert sum(phases.values()) == pytest.approx(figures(output, "whole step")[0], abs=0.5)
    kept = list(map(mebibytes, row(output, "kept for backward")))
    assert kept[0] == kept[1] and 0 < kept[3] < 0.8 * kept[0]
    assert "the difference is rounding" in output and "precision 32-true" in output
    assert "prefetch was not tried: with num_workers=0" in output and "joint was not tried" in output
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_every_set_up_trains_on_the_same_batches_though_lhotse_draws_new_ones(nemo_ext, corpus, monkeypatch):
    runs, stock_step = [], EncDecCTCModel.training_step

    def recording_step(self, batch, batch_nb):
        runs.extend([[]] if self.trainer.global_step == 0 else [])
        runs[-1].append((batch[1].tolist(), float(batch[0].sum())))
        return stock_step(self, batch, batch_nb)

    monkeypatch.setattr(EncDecCTCModel, "training_step", recording_step)
    random = ["++model.train_ds={use_lhotse:true,batch_size:3,perturb_speed:true,truncate_duration:1.0,num_workers:1}"]
    output = nemo_ext("profile", RECIPE, *TINY, *random, "--manifest", corpus, *QUICK)
    assert row(output, "ms a step") == [*MODULES, "+ prefetch"]
    whole = [run for run in runs if len(run) == 2]
    assert len(whole) > 10 and whole[0][0] != whole[0][1] and all(run == whole[0] for run in whole)


def test_a_transducer_on_a_cpu_is_compared_with_a_loss_that_is_free(nemo_ext, corpus, tmp_path):
    tiny_asr.build_model("hybrid", **tiny_asr._TDT).save_to(tmp_path / "model.nemo")
    output = nemo_ext(
        "profile", tmp_path / "model.nemo", corpus, "+trainer.log_every_n_steps=1", "+train_ds={batch_size:2}", *QUICK
    )
    assert row(output, "ms a step")[-2] == "+ joint"
    assert all(figures(output, "WER decoding")) and all(figures(output, "decoder and joint"))
    assert "free of charge" in output and "as fast as stock with its transducer loss free" in output


def test_a_nemo_file_runs_without_the_noise_files_of_its_trainer(nemo_ext, corpus, tmp_path):
    model = small_model("+model.spec_augment.time_warp=5")
    augmentor = {"noise": {"prob": 1.0, "manifest_path": "/elsewhere/noise.json"}, "gain": {"prob": 1.0}}
    model.cfg = OmegaConf.merge(
        OmegaConf.to_container(model.cfg),
        {"train_ds": {"manifest_filepath": None, "batch_size": 2, "augmentor": augmentor}},
    )
    model.save_to(tmp_path / "model.nemo")
    assert "give a manifest" in nemo_ext("profile", tmp_path / "model.nemo", status=2)
    output = nemo_ext("profile", tmp_path / "model.nemo", "--manifest", corpus, *QUICK)
    assert "without model.train_ds.augmentor.noise, whose file /elsewhere/noise.json" in output
    assert "augmentor.gain" not in output
    (override,) = shlex.split(output.partition("as overrides:")[2])
    assert "nemo.collections.ext.Accelerate" in override


def test_a_published_model_is_taken_as_it_is_and_upsampled_audio_is_no_fault(nemo_ext, corpus, tmp_path):
    blank = ("input_cfg", "manifest_filepath", "batch_duration", "bucket_duration_bins", "bucket_batch_size")
    blank += ("num_buckets", "bucket_buffer_size", "shuffle_buffer_size", "max_tps", "augmentor")
    train_ds = {"use_lhotse": True, "use_bucketing": True, "text_field": "answer", **dict.fromkeys(blank)}
    model = small_model(fast=False)
    model.cfg = OmegaConf.merge(OmegaConf.to_container(model.cfg), {"train_ds": train_ds})
    model.save_to(tmp_path / "model.nemo")
    entries = read_entries(corpus)
    for index, entry in enumerate(entries):
        telephone = scipy.signal.resample_poly(soundfile.read(entry["audio_filepath"])[0], 1, 2)
        soundfile.write(path := tmp_path / f"{index}.wav", telephone, 8000)
        entry["audio_filepath"] = str(path)
    words = ["profile", tmp_path / "model.nemo", "--manifest", write_entries(tmp_path / "m.json", entries), *QUICK]
    output = nemo_ext(*words, "model.train_ds.batch_size=3", "trainer.precision=bf16-mixed")
    assert row(output, "ms a step") == MODULES and "precision bf16-mixed" in output
    assert "the difference is rounding" in output
    assert "batch_sise" in nemo_ext(*words, "model.train_ds.batch_sise=3", status=2)


def test_a_fine_tuning_recipe_brings_its_model_and_reads_its_own_tar_files(nemo_ext, corpus, tmp_path):
    small_model(fast=False).save_to(tmp_path / "model.nemo")
    entries = read_entries(corpus)[:4]
    with tarfile.open(tmp_path / "audio_0.tar", "w") as archive:
        for index, entry in enumerate(entries):
            archive.add(entry["audio_filepath"], f"{index}.wav")
            entry["audio_filepath"] = f"{index}.wav"
    train_ds = {"manifest_filepath": str(write_entries(tmp_path / "m_0.json", entries).with_name("m_{0..0}.json"))}
    train_ds |= {"batch_size": 2, "is_tarred": True, "tarred_audio_filepaths": str(tmp_path / "audio_0.tar")}
    recipe = {"init_from_nemo_model": str(tmp_path / "model.nemo"), "model": {"train_ds": train_ds, "test_ds": "???"}}
    (tmp_path / "tune.yaml").write_text(yaml.safe_dump(recipe))
    assert "1 rounds of 2 steps" in nemo_ext("profile", tmp_path / "tune.yaml", *QUICK)


def test_canarys_recipe_gets_its_special_tokens_and_its_text_field(nemo_ext, corpus, tmp_path):
    entries = read_entries(corpus)
    tokenizers = tiny_asr.write_canary_tokenizers(tmp_path, [entry["text"] for entry in entries])
    model = OmegaConf.to_container(tiny_asr.build_model("canary", tokenizers=tokenizers).cfg)
    model["tokenizer"]["langs"] = {
        "spl_tokens": {"dir": None, "type": "bpe"},
        "en": {"dir": str(tokenizers / "text"), "type": "bpe"},
    }
    prompt = {"source_lang": "en", "target_lang": "en", "taskname": "asr", "pnc": "no"}
    manifest = write_entries(tmp_path / "m.json", [{"answer": each.pop("text"), **each, **prompt} for each in entries])
    model["train_ds"] = tiny_asr.data(manifest, 2, use_lhotse=True, text_field="answer", lang_field="target_lang")
    special = {
        "model_dir": str(tmp_path / "unbuilt"),
        "tokens": ["transcribe", "translate", "en"],
        "force_rebuild": False,
    }
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"spl_tokens": special, "model": model}))
    output = nemo_ext("profile", tmp_path / "c.yaml", *QUICK)
    assert "EncDecMultiTaskModel" in output and all(figures(output, "decoder and joint"))
    assert not (tmp_path / "unbuilt").exists()


def test_inference_needs_no_transcripts_and_compares_those_it_gets(nemo_ext, corpus, tmp_path):
    untranscribed = [{key: entry[key] for key in ("audio_filepath", "duration")} for entry in read_entries(corpus)]
    manifest = write_entries(tmp_path / "m.json", untranscribed)
    output = nemo_ext("profile", RECIPE, *TINY, "model.train_ds.batch_size=3", manifest, "--inference", *QUICK)
    assert row(output, "ms a step") == ["stock", "+ front_end", "+ encoder"] and "1 rounds of 2 steps" in output
    assert all(all(figures(output, phase)) for phase in INFERENCE_PHASES)
    assert "stock's for 6 of 6 utterances" in output and output.endswith("  NEMO_EXT=1\n")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["model.encoder.n_heads=7"], "NeMo cannot build the model"),
        (["model.encoder.feat_in=3"], "as stock"),
        (["model.train_ds.batch_size=many"], "model.train_ds.batch_size is 'many'"),
        (["++trainer.precision=17"], "trainer section"),
        (["++model.train_ds.augmentor={noise:{prob:1.0,manifest_path:gone.json}}"], "gone.json"),
    ],
)
def test_a_mistake_in_the_recipe_is_one_line(nemo_ext, corpus, words, cause):
    error = nemo_ext("profile", RECIPE, *TINY, *words, "--manifest", corpus, *QUICK, status=2)
    assert cause in error.splitlines()[-1] and "Traceback" not in error


@pytest.mark.parametrize("mode", [[], ["--inference"]])
def test_audio_too_loud_for_float32_is_named(nemo_ext, tmp_path, mode):
    soundfile.write(tmp_path / "loud.wav", 1e25 * torch.randn(16000).numpy(), 16000, subtype="FLOAT")
    manifest = write_manifest(tmp_path / "m.json", [Utterance(tmp_path / "loud.wav", 1.0, "a")])
    assert "loud.wav gives features" in nemo_ext("profile", RECIPE, *TINY, manifest, *mode, *QUICK, status=2)


def test_an_emtts_recipe_goes_to_its_own_profile(nemo_ext, corpus):
    words = ["profile", recipe_path("tts/tiny.yaml"), "assets=absent"]
    assert "model.codecmodel_path is 'absent/codec.nemo'" in nemo_ext(*words, status=2)
    assert "its own train_ds" in nemo_ext(*words, "--manifest", corpus, status=2)


def test_a_finished_run_keeps_no_optimizer_state(nemo_ext, corpus, monkeypatch):
    optimizers, build = [], torch.optim.Optimizer.__init__

    def note(optimizer, *args, **kwargs):
        assert not any(earlier.state for earlier in optimizers)
        optimizers.append(optimizer)
        build(optimizer, *args, **kwargs)

    monkeypatch.setattr(torch.optim.Optimizer, "__init__", note)
    nemo_ext("profile", RECIPE, *TINY, "--manifest", corpus, *QUICK)
    assert len(optimizers) > 2
