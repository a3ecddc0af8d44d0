"""A manifest of cached codes for the tiny EMTTS, with phonemes and languages."""

from pathlib import Path

import torch
from lhotse import CutSet, MonoCut, SupervisionSegment
from lhotse.testing.dummies import dummy_recording
from tokenizers import Tokenizer, models

from nemo_ext.cli.toys.tts_models import CODEBOOK_SIZE, CODEBOOKS, SAMPLES_PER_FRAME
from tests.support.evaluation_sets import read_entries, write_entries

LETTERS = "abcdefghijklmnopqrstuvwxyz"


def write_emtts_manifest(folder: Path, languages) -> Path:
    """One utterance for each of `languages`, from longest to shortest, each with a text of its own."""
    folder.mkdir(exist_ok=True)
    generator = torch.Generator().manual_seed(0)
    Tokenizer(models.BPE({letter: i for i, letter in enumerate(LETTERS)}, [])).save(str(folder / "phonemes.json"))
    entries = []
    for index, language in enumerate(languages):
        frames = 4 + 2 * (len(languages) - index)
        torch.save(torch.randint(CODEBOOK_SIZE, (CODEBOOKS, frames), generator=generator), folder / f"{index}.pt")
        # One frame, so that the dataset's random slice of the context has no choice.
        torch.save(torch.randint(CODEBOOK_SIZE, (CODEBOOKS, 1), generator=generator), folder / f"context{index}.pt")
        letters = torch.randperm(len(LETTERS), generator=generator)[: 12 + index % 14]
        entries.append(
            {
                "text": "".join(LETTERS[letter] for letter in letters),
                "ipa": LETTERS[: 1 + index * 7 % 11],
                "language": language,
                "duration": frames * SAMPLES_PER_FRAME / 16000,
                "target_audio_codes_path": str(folder / f"{index}.pt"),
                "context_audio_codes_path": str(folder / f"context{index}.pt"),
            }
        )
    return write_entries(folder / "codes.json", entries)


def write_emtts_shar(manifest: Path):
    """The manifest's utterances as lhotse Shar, beside it."""
    cuts = []
    for index, entry in enumerate(read_entries(manifest)):
        name, speaker = str(index), f"| Language:{entry['language']} Dataset:codes Speaker:one |"
        spoken = SupervisionSegment(name, name, 0, entry["duration"], text=entry["text"], speaker=speaker)
        cut = MonoCut(name, 0, entry["duration"], 0, [spoken], recording=dummy_recording(index, entry["duration"]))
        for kind in ("target", "context"):
            cut = cut.attach_tensor(f"{kind}_codes", torch.load(entry[f"{kind}_audio_codes_path"]).numpy())
        cuts.append(cut)
    (manifest.parent / "shar").mkdir()
    fields = {"target_codes": "numpy", "context_codes": "numpy"}
    CutSet.from_cuts(cuts).to_shar(manifest.parent / "shar", fields, shard_size=5, warn_unused_fields=False)


def emtts_shar_data(manifest: Path, batch_size, **options):
    """A `*_ds` section for what `write_emtts_shar` wrote."""
    dataset = {"shar_path": str(manifest.parent / "shar"), "batch_size": batch_size, **options}
    return {"use_lhotse": True, "volume_norm": False, "dataset": dataset}


def emtts_data(manifest: Path, batch_size):
    """A `*_ds` section."""
    return {
        "dataset": {
            "_target_": "nemo.collections.tts.data.text_to_speech_dataset.MagpieTTSDataset",
            "dataset_meta": {"codes": {"manifest_path": str(manifest), "audio_dir": str(manifest.parent)}},
        },
        "dataloader_params": {"batch_size": batch_size, "num_workers": 0},
    }


def with_phonemes(manifest: Path):
    """Model options that add a loss over phonemes to the one over audio frames."""
    tokenizer = {
        "_target_": "nemo.collections.common.tokenizers.text_to_speech.tts_tokenizers.IPABPETokenizer",
        "tokenizer_path": str(manifest.with_name("phonemes.json")),
    }
    return {"phoneme_tokenizer": tokenizer, "phoneme_loss_weight": 0.7, "phoneme_corruption_batch_prob": 0.0}
