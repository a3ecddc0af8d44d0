"""Which codec made a cache's codes. `cache-codes` notes it on each cut, and a model with another codec refuses them."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from nemo_ext.errors import InputError
from nemo_ext.formats.files import open_binary
from nemo_ext.formats.manifest import expand_paths

CODEC_FIELD = "nemo_ext_codec"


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


def refuse_codes_of_another_codec(model: Any, data_config: Any) -> None:
    """Check the first cut of each Shar that `data_config`, such as `model.cfg.train_ds`, names."""
    if not model.cfg.get("load_cached_codes_if_available"):
        return
    own = None
    for path in _first_shards(data_config):
        own = own or CodecRecord.of(model._codec_model, model.cfg.codecmodel_path)
        with open_binary(path) as lines:
            cut = json.loads(lines.readline() or "{}")
        if other := _other_codec(cut, own):
            raise InputError(
                f"{path.parent} holds codes of {other}, but model.codecmodel_path is {own}. "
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
    if "frame_shift" in codes:
        spans = [shape[-1] * codes["frame_shift"]]
    else:  # The cut may be a window of the recording that was encoded.
        spans = [part["duration"] for part in (cut, cut.get("recording"), custom.get("target_audio")) if part]
    if shape[0] == own.codebooks and any(_is_about(shape[-1], seconds * own.frame_rate) for seconds in spans):
        return None
    return f"a codec of about {shape[-1] / spans[0]:.3g} Hz and {shape[0]} codebooks"


def _is_about(frames: int, expected: float) -> bool:
    return abs(frames - expected) <= 0.1 * expected + 2  # A codec pads the end.


def _first_shards(config: Any, key: str = "") -> Iterator[Path]:
    """Wherever NeMo's loader takes a Shar: alone, in a weighted list, as a mapping of fields, or under `input_cfg`."""
    if isinstance(config, Mapping):
        for name in config:
            if not (OmegaConf.is_config(config) and OmegaConf.is_missing(config, name)):
                yield from _first_shards(config[name], name)
    elif isinstance(config, str):
        if key == "shar_path":
            yield from sorted(Path(config).glob("cuts.*jsonl*"))[:1]
        elif key == "cuts" and (first := next(expand_paths(config))).is_file():
            yield first
        elif key == "input_cfg" and Path(config).is_file():
            yield from _first_shards(OmegaConf.load(config), key)
    elif isinstance(config, Sequence):
        for item in config[:1] if key == "cuts" else config:
            yield from _first_shards(item, key)
