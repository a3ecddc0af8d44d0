"""A published model's `train_ds` describes the data that it was trained on, often with the values blanked out."""

import dataclasses
import re

from nemo_ext.cli.formats.datasets import Speech
from nemo_ext.training.manifests.json_lines import read_entries

# Options that a user sets for a run, and that a `.nemo` file may lack.
_RUN_OPTION = re.compile(
    r"((model\.)?train_ds\.(manifest_filepath|batch_size|batch_duration|num_workers|m(in|ax)_duration|text_field)"
    r"|trainer\.(precision|accelerator))="
)


def allow_new_run_options(overrides: list[str]) -> list[str]:
    """Mark those overrides with Hydra's `++`. Any other missing key is still an error, since it may be misspelt."""
    return ["++" + each if _RUN_OPTION.match(each) else each for each in overrides]


def with_manifest_text_field(speech: Speech) -> Speech:
    """The model's `text_field` may be `answer`, where the user's manifest has only `text`."""
    field = speech.train_ds.get("text_field", "text")
    first = next((entry for file in speech.manifest_files() for _, entry in read_entries(file)), None)
    if not isinstance(first, dict) or field in first or "text" not in first:
        return speech
    return dataclasses.replace(speech, train_ds=speech.train_ds | {"text_field": "text"})
