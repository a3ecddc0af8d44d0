"""A toy dialogue task: the user hums one of four tones, and the agent must answer with the next one.

The text is the same in every dialogue, so only the user's audio tells the right reply.
"""

import io
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from lhotse import CutSet, Recording, SupervisionSegment
from lhotse.cut import Cut
from torch import Tensor

from nemo_ext.testing.toy_tts.models import SAMPLE_RATE, SAMPLES_PER_FRAME, tiny_codec, write_models
from nemo_ext.tts.options import conditions_on_user_speech
from nemo_ext.tts.stock import AudioCodecModel

TONES = (200, 350, 500, 650)  # Hz. Whole periods fit in a frame, so every frame of a tone gets the same code.
REPLY_TEXT = "yes"
REPLY_FRAMES = 6
_FRAME_SECONDS = SAMPLES_PER_FRAME / SAMPLE_RATE


def right_reply(asked: int) -> int:
    return (asked + 1) % len(TONES)


def hum(tone: int, frames: int) -> Tensor:
    return 0.5 * torch.sin(2 * torch.pi * TONES[tone] / SAMPLE_RATE * torch.arange(frames * SAMPLES_PER_FRAME))


def tone_heard(audio: Tensor) -> int | None:
    """The tone that holds most of the energy of `audio`, `[samples]`, if one does."""
    if not len(audio):
        return None
    power = torch.fft.rfft(audio.float().cpu()).abs().square()
    hertz = torch.fft.rfftfreq(len(audio), 1 / SAMPLE_RATE)
    return next(
        (tone for tone, pitch in enumerate(TONES) if power[(hertz - pitch).abs() < 60].sum() > power.sum() / 2), None
    )


def write_task(folder: Path, *, seed: int = 0) -> None:
    """Write all that `conf/tts/tiny.yaml` needs: the tiny models, and dialogues with cached codes as lhotse Shar."""
    torch.manual_seed(seed)
    codec = _codec_for_tones()
    write_models(folder, codec)
    for split, question_frames in (("train", (3, 4, 5, 6, 7) * 2), ("validation", (5,))):
        kinds = enumerate(itertools.product(range(len(TONES)), question_frames))
        cuts = [_dialogue(f"{split}-{index}", asked, frames, codec) for index, (asked, frames) in kinds]
        (folder / split).mkdir(exist_ok=True)
        fields = {"recording": "wav", "target_codes": "numpy", "context_codes": "numpy"}
        CutSet.from_cuts(cuts).to_shar(folder / split, fields=fields)


def ask(model: Any, folder: Path, rounds: int = 3) -> list[tuple[int, int | None]]:
    """Hum each tone to `model` `rounds` times. Returns (tone asked, tone heard back) and leaves audio in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    context = folder / "context.wav"
    soundfile.write(context, np.zeros(SAMPLE_RATE), SAMPLE_RATE)
    answers = []
    for index in range(rounds * len(TONES)):
        asked, question = index % len(TONES), folder / f"{index}-user.wav"
        soundfile.write(question, hum(asked, 4 + index // len(TONES) % 3).numpy(), SAMPLE_RATE)
        user_turn = {"user_audio_file_path": str(question)} if conditions_on_user_speech(model.cfg) else {}
        audio, lengths = model.do_tts(
            REPLY_TEXT,
            str(context),
            context_audio_duration=model.cfg.context_duration_max,
            use_cfg=False,
            use_local_transformer=False,
            temperature=0.0,
            max_steps=2 * REPLY_FRAMES,
            **user_turn,
        )
        reply = audio[0, : lengths[0]].float().cpu()
        soundfile.write(folder / f"{index}-agent.wav", reply.numpy(), SAMPLE_RATE)
        answers.append((asked, tone_heard(reply)))
    return answers


def _codec_for_tones(steps: int = 150) -> AudioCodecModel:
    """A tiny codec whose decoder has learnt to play the four tones and silence."""
    silence = torch.zeros(2 * SAMPLES_PER_FRAME)
    sounds = torch.stack([torch.cat([silence, hum(tone, REPLY_FRAMES)]) for tone in range(len(TONES))])
    codec = tiny_codec(sounds)
    with torch.no_grad():
        codes, lengths = codec.encode(audio=sounds, audio_len=torch.full((len(sounds),), sounds.shape[1]))
        inputs = codec.dequantize(tokens=codes, tokens_len=lengths)
    optimizer = torch.optim.Adam(codec.audio_decoder.parameters(), lr=1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        played, _ = codec.decode_audio(inputs=inputs, input_len=lengths)
        torch.nn.functional.mse_loss(played, sounds).backward()
        optimizer.step()
    return codec


def _dialogue(name: str, asked: int, frames: int, codec: AudioCodecModel) -> Cut:
    user = torch.cat([hum(asked, frames), torch.zeros(REPLY_FRAMES * SAMPLES_PER_FRAME)])
    wave = io.BytesIO()
    soundfile.write(wave, user.numpy(), SAMPLE_RATE, format="WAV")
    cut = Recording.from_bytes(wave.getvalue(), name).to_cut()
    cut.supervisions = [
        SupervisionSegment(f"{name}-user", name, 0, frames * _FRAME_SECONDS, speaker="user"),
        SupervisionSegment(
            f"{name}-agent",
            name,
            frames * _FRAME_SECONDS,
            REPLY_FRAMES * _FRAME_SECONDS,
            speaker="agent",
            text=REPLY_TEXT,
        ),
    ]
    # Encoded apart: the codec looks ahead, so the silence before a reply would otherwise give the reply away.
    silence = _codes_of(torch.zeros_like(user), codec)[:, [REPLY_FRAMES // 2] * frames]
    reply = _codes_of(hum(right_reply(asked), REPLY_FRAMES + 2), codec)[:, 1:-1]
    cut = cut.attach_tensor("target_codes", np.concatenate([silence, reply], axis=1))
    return cut.attach_tensor("context_codes", silence)


@torch.no_grad()
def _codes_of(audio: Tensor, codec: AudioCodecModel) -> np.ndarray:
    codes, _ = codec.encode(audio=audio[None], audio_len=torch.tensor([len(audio)]))
    return codes[0].numpy()
