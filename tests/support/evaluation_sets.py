"""One small corpus in each of the forms that NeMo evaluates."""

import json
import tarfile
from pathlib import Path

import torch
from lhotse import CutSet
from nemo.collections.common.data.lhotse.nemo_adapters import LazyNeMoIterator

from nemo_ext.cli.toys.synthetic_speech import write_corpus
from tests.support.tiny_asr import build_model, data, make_trainer, write_canary_tokenizers

UTTERANCES = 17
SHARDS = 4


def write_sets(folder: Path) -> Path:
    """`all.json`, its first utterances as `first<N>.json`, and `silence.json`, `canary.json`, `tarred/`, `shar/`."""
    entries = read_entries(write_corpus(folder / "all.json", UTTERANCES, max_words=3))
    for count in (1, 2, 4, 5, 6, 8, 12):
        write_entries(folder / f"first{count}.json", entries[:count])
    shortest = min(entries, key=lambda entry: entry["duration"])
    write_entries(folder / "silence.json", [*entries[:4], {**shortest, "text": ""}])

    prompt = {"source_lang": "en", "taskname": "asr", "pnc": "no"}
    tasks = [{**prompt, "target_lang": "en"}] * 2 + [{**prompt, "target_lang": "de", "taskname": "ast"}]
    write_entries(folder / "canary.json", [{**entry, **tasks[i % 3]} for i, entry in enumerate(entries[:7])])
    write_canary_tokenizers(folder / "tokenizers", [entry["text"] for entry in entries])
    _train_canary(folder)

    write_tarred(folder / "tarred", entries)
    (folder / "shar").mkdir()
    cuts = CutSet(LazyNeMoIterator(str(folder / "all.json"))).to_eager()
    cuts.to_shar(folder / "shar", {"recording": "wav"}, shard_size=5)
    return folder


def read_entries(manifest):
    return [json.loads(line) for line in Path(manifest).read_text().splitlines()]


def write_entries(manifest, entries):
    Path(manifest).write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return manifest


def _train_canary(folder):
    """Just enough for a BLEU above 0 and hypotheses that end."""
    trainer = make_trainer(max_epochs=40)
    section = data(folder / "canary.json", 7, use_lhotse=True, lang_field="target_lang")
    options = {"train_ds": section, "optim": {"name": "adam", "lr": 2e-2}}
    model = build_model("canary", trainer, tokenizers=folder / "tokenizers", **options)
    trainer.fit(model)
    torch.save(model.state_dict(), folder / "canary.pt")


def write_tarred(folder, entries):
    folder.mkdir()
    members = []
    for shard in range(SHARDS):
        with tarfile.open(folder / f"audio_{shard}.tar", "w") as archive:
            for entry in entries[shard::SHARDS]:
                name = Path(entry["audio_filepath"]).name
                archive.add(entry["audio_filepath"], name)
                members.append({**entry, "audio_filepath": name, "shard_id": shard})
    write_entries(folder / "members.json", members)
