"""Checking that the ranks will read the whole of an evaluation set. All ranks raise the same error, so none hangs."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from nemo.collections.asr.data.audio_to_text import expand_sharded_filepaths
from nemo.collections.asr.data.audio_to_text_dataset import convert_to_config_list
from omegaconf import DictConfig, ListConfig

from nemo_ext.errors import InputError
from nemo_ext.training import loader_inspection as inspection
from nemo_ext.training.families.scorer import unsupported
from nemo_ext.training.manifests import shards
from nemo_ext.training.ranks import all_gather


def check_shards(trainer: Trainer, loader: Any) -> None:
    """Raise if a tar or Shar shard is damaged or dropped. The ranks split the reading, so all must call this."""
    if parts := inspection.lhotse_parts(loader):
        checks = shards.lhotse_checks(inspection.lazy_nodes(parts[1].cuts))
        _gather_or_raise(trainer, lambda: [check() for check in checks[trainer.global_rank :: trainer.world_size]])
    for dataset in shards.tarred_parts(loader.dataset):
        _check_tarred(trainer, dataset)


def check_loadable(batches: Iterable[Any]) -> None:
    """Raise for the first cut whose audio does not load. If all load, the model's dataset dropped some on purpose."""
    for cut in (cut for cuts in batches for cut in cuts if getattr(cut, "has_recording", False)):
        try:
            cut.load_audio()
        except Exception as error:  # each of lhotse's audio backends raises its own
            raise InputError(
                f"ExactEvaluation: cannot load {shards.name_of(cut)} ({error!s:.200}); repair it, or copy it again."
            ) from None


def _check_tarred(trainer: Trainer, dataset: Any) -> None:
    """NeMo scatters tar files over the ranks, and drops the remainder if they do not divide evenly."""
    own_tars = shards.tars_of(dataset)
    tars_by_rank = all_gather(trainer, own_tars)
    section = trainer.lightning_module.cfg.get("test_ds" if trainer.testing else "validation_ds")  # type: ignore[union-attr,operator]
    is_replicated = all(tars == own_tars for tars in tars_by_rank)
    all_tars = own_tars if is_replicated else [tar for tars in tars_by_rank for tar in tars]
    # Not `batch_limit`: this also runs as `fit` starts, when the trainer's stage is training.
    is_limited = isinstance(trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches, int)
    for configured in [] if is_replicated else _configured_tars(section):
        dropped = configured[len(configured) - len(configured) % trainer.world_size :]
        if dropped and set(configured) - set(dropped) == set(all_tars):
            if not is_limited:
                raise unsupported(
                    f"NeMo drops {', '.join(dropped)}, which is left of {len(configured)} shards on "
                    f"{trainer.world_size} ranks; use a number of shards that divides by {trainer.world_size}, "
                    "tarred_shard_strategy=replicate, or use_lhotse=true"
                )
            all_tars = configured  # A limited run may do without the dropped shards, but we still check them.
    to_read = all_tars[trainer.global_rank :: trainer.world_size]
    contents_by_rank = _gather_or_raise(trainer, lambda: [(tar, shards.recordings_in(tar)) for tar in to_read])
    contents = list(itertools.chain.from_iterable(contents_by_rank))
    _gather_or_raise(trainer, lambda: shards.check_recordings(dataset, contents, _configured_manifests(section)))


def _gather_or_raise(trainer: Trainer, work: Callable[[], Any]) -> list[Any]:
    """Each rank's result of `work`. If it fails on any rank, every rank raises the first error."""
    try:
        result = work()
    except InputError as error:
        result = error
    results = all_gather(trainer, result)
    for each in results:
        if isinstance(each, InputError):
            raise InputError(f"ExactEvaluation: {each}")
    return results


def _configured_tars(section: Any) -> Iterator[list[str]]:
    return _configured_files(section, "tarred_audio_filepaths")


def _configured_manifests(section: Any) -> Iterator[str]:
    return (name for files in _configured_files(section, "manifest_filepath") for name in files)


def _configured_files(node: Any, key: str) -> Iterator[list[str]]:
    """The files under `key` of each tarred dataset in a section, which may list several sets."""
    if isinstance(node, ListConfig):
        for member in node:
            yield from _configured_files(member, key)
    elif isinstance(node, DictConfig):
        if node.get("tarred_audio_filepaths") and node.get(key):
            for group in convert_to_config_list(node[key]):
                yield list(expand_sharded_filepaths(group[0] if len(group) == 1 else group, "replicate", 1, 0))
        for inner in ("ds_item", "manifest_filepath"):
            yield from _configured_files(node.get(inner), key)
