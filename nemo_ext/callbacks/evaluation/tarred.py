"""Whether the ranks read all of one of NeMo's tarred sets, which drops the shards that do not divide among them."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from nemo.collections.asr.data.audio_to_text import expand_sharded_filepaths
from nemo.collections.asr.data.audio_to_text_dataset import convert_to_config_list
from nemo.utils import logging
from omegaconf import DictConfig, ListConfig

from nemo_ext.callbacks.trainer.ranks import gathered
from nemo_ext.families.scorer import refusal


def parts_of(dataset: Any) -> list[Any]:
    """The tarred datasets in a stream."""
    if hasattr(dataset, "datasets"):
        return [part for member in dataset.datasets for part in parts_of(member)]
    return [dataset] if hasattr(dataset, "manifest_processor") else []


def check_coverage(trainer: Trainer, dataset: Any, own_utterances: int) -> None:
    """Refuse a set that loses shards to the number of ranks. Every rank must call this."""
    parts = parts_of(dataset)
    own_shards = [shard for part in parts for shard in _shards(part)]
    shards, counts = zip(*gathered(trainer, (own_shards, own_utterances)), strict=True)
    is_replicated = bool(own_shards) and all(each == own_shards for each in shards)
    found, listed = counts[0] if is_replicated else sum(counts), sum(map(len, parts))
    if found == listed:
        return
    read = {shard for each in shards for shard in each}
    section = trainer.lightning_module.cfg.get("test_ds" if trainer.testing else "validation_ds")  # type: ignore[union-attr,operator]
    for named in [] if is_replicated else _named_shards(section):
        dropped = len(named) % trainer.world_size
        if dropped and len(read.intersection(named)) == len(named) - dropped > 0:
            raise refusal(
                f"the ranks read {found} utterances from a tarred set of {listed}, because NeMo drops what is left of "
                f"{len(named)} shards on {trainer.world_size} ranks; use a number of shards that divides by "
                f"{trainer.world_size}, tarred_shard_strategy=replicate, or use_lhotse=true"
            )
    logging.warning(
        f"ExactEvaluation scores the {found} utterances in the tar files that were read; the manifest has {listed}."
    )


def _shards(dataset: Any) -> list[str]:
    """This rank's, from its webdataset pipeline. The dataset keeps no record of the others."""
    stages = [stage for member in vars(dataset).values() for stage in getattr(member, "pipeline", ())]
    return [url for stage in stages for url in getattr(stage, "urls", ())]


def _named_shards(node: Any) -> Iterator[list[str]]:
    """The tar files of each tarred dataset in a section, which may list several sets."""
    if isinstance(node, ListConfig):
        for member in node:
            yield from _named_shards(member)
    elif isinstance(node, DictConfig):
        if paths := node.get("tarred_audio_filepaths"):
            for group in convert_to_config_list(paths):
                yield list(expand_sharded_filepaths(group[0] if len(group) == 1 else group, "replicate", 1, 0))
        for key in ("ds_item", "manifest_filepath"):
            yield from _named_shards(node.get(key))
