"""Refusing an evaluation set of which the ranks would read only a part. They all raise alike, so that none hangs."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from nemo.collections.asr.data.audio_to_text import expand_sharded_filepaths
from nemo.collections.asr.data.audio_to_text_dataset import convert_to_config_list
from omegaconf import DictConfig, ListConfig

from nemo_ext.errors import InputError
from nemo_ext.training import loader_inspection as inspection
from nemo_ext.training.families.scorer import refusal
from nemo_ext.training.manifests import shards
from nemo_ext.training.trainer.ranks import gathered


def check_shards(trainer: Trainer, loader: Any) -> None:
    """The ranks share out the reading. Every rank must call this."""
    if parts := inspection.lhotse_parts(loader):
        checks = shards.lhotse_checks(inspection.lazy_nodes(parts[1].cuts))
        _on_every_rank(trainer, lambda: [check() for check in checks[trainer.global_rank :: trainer.world_size]])
    for dataset in shards.tarred_parts(loader.dataset):
        _check_tarred(trainer, dataset)


def check_loadable(batches: Iterable[Any]) -> None:
    """Name a cut that lhotse passed over. If all of them load, it was the model's dataset that chose to drop some."""
    for cut in (cut for cuts in batches for cut in cuts if getattr(cut, "has_recording", False)):
        try:
            cut.load_audio()
        except Exception as error:  # each of lhotse's audio backends raises its own
            raise InputError(
                f"ExactEvaluation: cannot load {shards.name_of(cut)} ({error!s:.200}); mend it, or copy it again."
            ) from None


def _check_tarred(trainer: Trainer, dataset: Any) -> None:
    own = shards.tars_of(dataset)
    each_ranks = gathered(trainer, own)
    section = trainer.lightning_module.cfg.get("test_ds" if trainer.testing else "validation_ds")  # type: ignore[union-attr,operator]
    is_replicated = all(tars == own for tars in each_ranks)
    read = own if is_replicated else [tar for tars in each_ranks for tar in tars]
    is_limited = isinstance(trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches, int)
    for named in [] if is_replicated else _named_tars(section):
        dropped = named[len(named) - len(named) % trainer.world_size :]
        if dropped and set(named) - set(dropped) == set(read):
            if not is_limited:
                raise refusal(
                    f"NeMo drops {', '.join(dropped)}, which is left of {len(named)} shards on {trainer.world_size} "
                    f"ranks; use a number of shards that divides by {trainer.world_size}, "
                    "tarred_shard_strategy=replicate, or use_lhotse=true"
                )
            read = named  # The first batches need no more, but the set is checked as a whole.
    share = read[trainer.global_rank :: trainer.world_size]
    shares = _on_every_rank(trainer, lambda: [(tar, shards.recordings_in(tar)) for tar in share])
    held = list(itertools.chain.from_iterable(shares))
    _on_every_rank(trainer, lambda: shards.check_recordings(dataset, held, _named_manifests(section)))


def _on_every_rank(trainer: Trainer, work: Callable[[], Any]) -> list[Any]:
    """Each rank's result of `work`, or else the first rank's error."""
    try:
        result = work()
    except InputError as error:
        result = error
    results = gathered(trainer, result)
    for each in results:
        if isinstance(each, InputError):
            raise InputError(f"ExactEvaluation: {each}")
    return results


def _named_tars(section: Any) -> Iterator[list[str]]:
    return _named_files(section, "tarred_audio_filepaths")


def _named_manifests(section: Any) -> Iterator[str]:
    return (name for files in _named_files(section, "manifest_filepath") for name in files)


def _named_files(node: Any, key: str) -> Iterator[list[str]]:
    """The files under `key` of each tarred dataset in a section, which may list several sets."""
    if isinstance(node, ListConfig):
        for member in node:
            yield from _named_files(member, key)
    elif isinstance(node, DictConfig):
        if node.get("tarred_audio_filepaths") and node.get(key):
            for group in convert_to_config_list(node[key]):
                yield list(expand_sharded_filepaths(group[0] if len(group) == 1 else group, "replicate", 1, 0))
        for inner in ("ds_item", "manifest_filepath"):
            yield from _named_files(node.get(inner), key)
