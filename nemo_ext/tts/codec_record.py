"""Which codec made a cache's codes. `cache-codes` notes it on each cut, and a model with another codec refuses them."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lhotse.shar.readers import TarIterator
from omegaconf import OmegaConf

from nemo_ext.errors import InputError
from nemo_ext.files import SHAR_CUTS, expand_paths, open_binary

CODEC_FIELD = "nemo_ext_codec"
_SHARDS_CHECKED = 16  # Of each Shar. Every rank opens them, and a set may have a hundred thousand.
_LOADERS = {"train_ds": "_train_dl", "validation_ds": "_validation_dl", "test_ds": "_test_dl"}


@dataclass(frozen=True)
class CodecRecord:
    """`encoder` is a digest of the encoder's weights, so a codec whose decoder alone was tuned is the same one."""

    name: str
    frame_rate: float
    codebooks: int
    encoder: str

    @classmethod
    def of(cls, codec: Any, path: str | Path) -> "CodecRecord":
        # Rounded, because a trainer under bf16-true casts the codec. Sorted, because torch renames normed weights.
        rounded = (weight.detach().cpu().bfloat16().view(torch.int16) for weight in codec.audio_encoder.parameters())
        digests = sorted(hashlib.sha256(weight.numpy().tobytes()).digest() for weight in rounded)
        encoder = hashlib.sha256(b"".join(digests)).hexdigest()[:16]
        return cls(Path(path).name, codec.sample_rate / codec.samples_per_frame, int(codec.num_codebooks), encoder)

    def as_field(self) -> dict[str, Any]:
        return {CODEC_FIELD: asdict(self)}

    def __str__(self) -> str:
        return f"{self.name} ({self.frame_rate:.3g} Hz, {self.codebooks} codebooks, encoder {self.encoder})"


class _Shard(NamedTuple):
    cuts: Path
    codes: Path | None = None  # In NVIDIA's layout the cuts do not mention their codes.

    def first_cut(self) -> dict[str, Any]:
        with open_binary(self.cuts) as lines:
            cut = json.loads(lines.readline() or "{}")
        if cut and self.codes and self.codes.is_file():
            codes, _ = next(iter(TarIterator(self.codes)), (None, None))
            cut["custom"] = (cut.get("custom") or {}) | {"target_codes": codes and codes.to_dict()}
        return cut


def refuse_loaders_of_another_codec(model: Any) -> None:
    """Check each data section of `model`'s config that it has a loader for. A restored model's may be stale."""
    for section, loader in _LOADERS.items():
        if getattr(model, loader, None) is not None:
            refuse_codes_of_another_codec(model, model.cfg.get(section))


def refuse_codes_of_another_codec(model: Any, data_config: Any) -> None:
    """Check a sample of the shards of each Shar that `data_config`, such as `model.cfg.train_ds`, names."""
    if not model.cfg.get("load_cached_codes_if_available"):
        return
    own = None
    for shard in _sampled_shards(data_config):
        own = own or CodecRecord.of(model._codec_model, model.cfg.codecmodel_path)
        if other := _other_codec(shard.first_cut(), own):
            raise InputError(
                f"{shard.codes or shard.cuts} holds codes of {other}, but model.codecmodel_path is {own}. "
                "Use that codec, or run `nemo-ext cache-codes` with this one."
            )


def _other_codec(cut: dict[str, Any], own: CodecRecord) -> str | None:
    custom = cut.get("custom") or {}
    if CODEC_FIELD in custom:
        recorded = CodecRecord(**custom[CODEC_FIELD])
        is_same = all(getattr(recorded, key) == getattr(own, key) for key in ("frame_rate", "codebooks", "encoder"))
        return None if is_same else str(recorded)
    # An older cache, or one made by other means, shows its codec only by the shape of its codes.
    codes = custom.get("target_codes") or {}
    if not (shape := codes.get("array", codes).get("shape")):
        return None
    # Accept a match with any duration: the cut may be a window of what was encoded, and `frame_shift` may be wrong.
    spans = [part["duration"] for part in (cut, cut.get("recording"), custom.get("target_audio")) if part]
    if "frame_shift" in codes:
        spans.append(shape[-1] * codes["frame_shift"])
    if shape[0] == own.codebooks and any(_is_about(shape[-1], seconds * own.frame_rate) for seconds in spans):
        return None
    return f"a codec of about {shape[-1] / spans[0]:.3g} Hz and {shape[0]} codebooks"


def _is_about(frames: int, expected: float) -> bool:
    return abs(frames - expected) <= 0.1 * expected + 2  # A codec pads the end.


def _sampled_shards(config: Any, key: str = "") -> Iterator[_Shard]:
    """Wherever NeMo's loader takes a Shar: alone, in a weighted list, as a mapping of fields, or under `input_cfg`."""
    if isinstance(config, Mapping) and key == "shar_path":
        cuts, codes = (_sampled_files(config.get(field) or []) for field in ("cuts", "target_codes"))
        shards = map(_Shard, cuts, codes) if len(codes) == len(cuts) else map(_Shard, cuts)
        yield from (shard for shard in shards if shard.cuts.is_file())
    elif isinstance(config, Mapping):
        for name in config:
            if not (OmegaConf.is_config(config) and OmegaConf.is_missing(config, name)):
                yield from _sampled_shards(config[name], name)
    elif isinstance(config, str):
        if key == "shar_path":
            yield from map(_Shard, _spread(sorted(Path(config).glob(SHAR_CUTS))))
        elif key == "input_cfg" and Path(config).is_file():
            yield from _sampled_shards(OmegaConf.load(config), key)
    elif isinstance(config, Sequence):
        for item in config:
            yield from _sampled_shards(item, key)


def _sampled_files(field: str | Sequence[str]) -> list[Path]:
    """A field is a pattern, or a list of files."""
    return _spread(expand_paths(field)) if isinstance(field, str) else [Path(file) for file in _spread(field)]


def _spread(shards: Sequence[Any]) -> list[Any]:
    """An evenly spaced sample that includes the first and the last."""
    places = np.linspace(0, len(shards) - 1, min(len(shards), _SHARDS_CHECKED))
    return [shards[round(place)] for place in places]
