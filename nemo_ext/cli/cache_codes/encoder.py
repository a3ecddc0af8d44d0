"""Encoding recordings in batches, to the codes that each would get alone.

A codec's convolutions use reflection padding at the end of the batch, so padding a recording to a longer one's length
changes its last codes. Only recordings of the same number of frames share a batch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lhotse.cut import Cut
from omegaconf import OmegaConf

from nemo_ext.cli.cache_codes.entries import Audio, Entry
from nemo_ext.cli.cache_codes.output import chunks
from nemo_ext.cli.formats.archives import read_config
from nemo_ext.errors import InputError
from nemo_ext.tts.codec_record import CodecRecord
from nemo_ext.tts.conversations import USER_CODE_SPANS, USER_CODES, Span
from nemo_ext.tts.stock import AudioCodecModel

_GPU_BATCH_SECONDS = 100
_BATCHES_WAITING = 30  # At most this many batches of audio wait for recordings of the same length.
_READERS = 4
_FEW_FRAMES = 16  # Enough for any codec's reflection padding.

_Key = tuple[int, str | Span]  # An entry's place in its shard, and a field or a user's turn.


class Encoder:
    def __init__(self, path: Path, device: torch.device, *, batch_duration: int | None, volume_norm: bool) -> None:
        self.device = device
        self._codec = _load_codec(path)
        self.record = CodecRecord.of(self._codec, path)
        self._codec.to(device)
        self._rate, self._frame = self._codec.sample_rate, self._codec.samples_per_frame
        if batch_duration is None:
            # Batching changes the rounding, which now and then changes a code. On a CPU it gains too little for that.
            batch_duration = 0 if device.type == "cpu" else _GPU_BATCH_SECONDS
        self._batch_frames = batch_duration * self._rate // self._frame
        self._volume_norm = volume_norm

    def with_codes(self, entries: Sequence[Entry], advance: Callable[[int], object]) -> list[Cut]:
        cuts: list[Cut] = []
        codes: dict[_Key, np.ndarray] = {}
        waiting: dict[int, dict[_Key, np.ndarray]] = defaultdict(dict)  # By length in frames.
        for index, audio in enumerate(self._loaded(entries)):
            audio.cut.custom |= self.record.as_field()
            cuts.append(audio.cut)
            recordings: list[tuple[str | Span, np.ndarray]] = [*audio.whole.items(), *audio.user_turns.items()]
            for name, samples in recordings:
                frames = -(-len(samples) // self._frame)
                if waiting[frames] and frames * (len(waiting[frames]) + 1) > self._batch_frames:
                    codes |= self._encoded(waiting.pop(frames), frames)
                waiting[frames][index, name] = samples
            while sum(frames * len(group) for frames, group in waiting.items()) > _BATCHES_WAITING * self._batch_frames:
                fullest = max(waiting, key=lambda frames: frames * len(waiting[frames]))
                codes |= self._encoded(waiting.pop(fullest), fullest)
            advance(1)
        for frames, group in waiting.items():
            codes |= self._encoded(group, frames)

        by_entry: dict[int, dict[str | Span, np.ndarray]] = defaultdict(dict)
        for (index, name), value in codes.items():
            by_entry[index][name] = value
        return [_attached(cut, by_entry[index]) for index, cut in enumerate(cuts)]

    def _loaded(self, entries: Sequence[Entry]) -> Iterator[Audio]:
        with ThreadPoolExecutor(_READERS) as readers:
            for few in chunks(entries, 4 * _READERS):
                yield from readers.map(lambda entry: entry.load(self._rate, self._frame, self._volume_norm), few)

    def _encoded(self, group: dict[_Key, np.ndarray], frames: int) -> dict[_Key, np.ndarray]:
        try:
            codes = self._codes(list(group.values()), frames)
        except torch.cuda.OutOfMemoryError:
            raise InputError(
                f"a batch does not fit on {self.device}; run again with a lower --batch-duration."
            ) from None
        except RuntimeError:
            if frames >= _FEW_FRAMES:
                raise
            codes = self._codes(list(group.values()), _FEW_FRAMES)[:, :, :frames]  # Too short to be encoded alone.
        return dict(zip(group, codes, strict=True))

    def _codes(self, recordings: list[np.ndarray], frames: int) -> np.ndarray:
        samples = frames * self._frame
        audio = torch.from_numpy(np.stack([np.pad(each, (0, samples - len(each))) for each in recordings]))
        lengths = torch.full((len(audio),), samples, device=self.device)
        # With TF32, whose rounding is coarse, the kernel that cuDNN picks for a batch size would show in the codes.
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            codes, _ = self._codec.encode(audio=audio.to(self.device, torch.float32), audio_len=lengths)
        return codes.int().cpu().numpy()


def _attached(cut: Cut, codes: dict[str | Span, np.ndarray]) -> Cut:
    turns = sorted((name, value) for name, value in codes.items() if isinstance(name, tuple))
    fields = {name: value for name, value in codes.items() if isinstance(name, str)}
    if turns:
        fields[USER_CODES] = np.concatenate([value for _, value in turns], axis=1)
        cut.custom[USER_CODE_SPANS] = [[*span, value.shape[1]] for span, value in turns]
    for name, value in fields.items():
        cut = cut.attach_tensor(name, value)
    return cut


def _load_codec(path: Path) -> Any:
    config = read_config(path)
    if "audio_encoder" not in config or not config.get("vector_quantizer"):
        raise InputError(f"--codec {path} is not an AudioCodecModel with a quantizer; give the recipe's codec.")
    config["use_scl_loss"] = False  # That loss would download a speaker model.
    config = {key: value for key, value in config.items() if not key.endswith("_ds")}
    return AudioCodecModel.restore_from(str(path), OmegaConf.create(config), map_location="cpu", strict=False).eval()
