"""A toy dialogue task: the user hums one of four tones, and the agent must answer with the next one.

The text is the same in every dialogue, so only the user's audio tells the right reply. The dialogues are as
awkward as real ones: they have several exchanges, pauses and overlaps, and some open with a user who says nothing.
"""

import io
import json
import random
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
import torch
from lhotse import CutSet, Recording, SupervisionSegment
from lhotse.cut import Cut
from lightning.pytorch import Trainer, seed_everything
from torch import Tensor

from nemo_ext.cli.toys.tts_models import SAMPLE_RATE, SAMPLES_PER_FRAME, tiny_codec, tiny_recipe, write_models
from nemo_ext.tts.model import OffloadedEasyMagpieTTSModel
from nemo_ext.tts.options import conditions_on_user_speech
from nemo_ext.tts.stock import AudioCodecModel

TONES = (200, 350, 500, 650)  # Hz. Whole periods fit in a frame, so every frame of a tone gets the same code.
TONE_NAMES = ("do", "re", "mi", "fa")
REPLY_TEXT = "yes"
REPLY_FRAMES = 6
_FRAME_SECONDS = SAMPLES_PER_FRAME / SAMPLE_RATE
_SPEAKERS = ("user", "agent")  # In the order of their channels.
_OPENING_TONE = 0  # What the agent hums to a user who has said nothing.
_DIALOGUES = {"train": 200, "validation": 8}
_MOST_FRAMES = 10 * REPLY_FRAMES  # Where a reply that does not end is stopped.


class Answer(NamedTuple):
    asked: int
    heard: int | None
    frames: int


class _Turn(NamedTuple):
    speaker: str
    tone: int
    start: int  # In frames, as is the next.
    end: int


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
    write_models(folder, codec, decoder_layers=2)
    # Encoded apart: the codec looks ahead, so the silence before a reply would otherwise give the reply away.
    sounds = [*(hum(tone, 3) for tone in range(len(TONES))), torch.zeros(3 * SAMPLES_PER_FRAME)]
    codes = np.stack([_codes_of(sound, codec)[:, 1] for sound in sounds], axis=1)
    rng = random.Random(seed)
    for split, count in _DIALOGUES.items():
        cuts = [_dialogue(f"{split}-{index}", *_script(rng), codes) for index in range(count)]
        (folder / split).mkdir(exist_ok=True)
        fields = {"recording": "wav", "target_codes": "numpy", "context_codes": "numpy"}
        CutSet.from_cuts(cuts).to_shar(folder / split, fields=fields)


def write_raw_audio(folder: Path, *, seed: int = 0) -> None:
    """Input for `nemo-ext cache-codes`: a manifest of each tone under its name, and cuts of stereo dialogues."""
    folder.mkdir()
    rows = []
    for tone, name in enumerate(TONE_NAMES):
        soundfile.write(folder / f"{name}.wav", hum(tone, REPLY_FRAMES).numpy(), SAMPLE_RATE)
        rows.append({"audio_filepath": f"{name}.wav", "duration": REPLY_FRAMES * _FRAME_SECONDS, "text": name})
    (folder / "utterances.json").write_text("".join(f"{json.dumps(row)}\n" for row in rows * 2))

    rng, cuts = random.Random(seed), []
    for index in range(_DIALOGUES["train"]):
        turns, frames = _script(rng)
        path = folder.absolute() / f"dialogue-{index}.wav"
        soundfile.write(path, np.stack([_audio(turns, frames, who) for who in _SPEAKERS], axis=1), SAMPLE_RATE)
        cuts.append(Recording.from_file(path).to_cut())
        cuts[-1].supervisions = _supervisions(path.stem, turns, stereo=True)
    CutSet(cuts).to_file(folder / "dialogues.jsonl")


def train(folder: Path, *, hears_user: bool, seed: int = 0) -> tuple[OffloadedEasyMagpieTTSModel, float]:
    """Train on what `write_task` left in `folder`. Returns the model, in eval mode, and its validation loss."""
    recipe = tiny_recipe(folder)
    recipe.model.condition_on_user_speech = hears_user
    seed_everything(seed, verbose=False)
    trainer = Trainer(**recipe.trainer, default_root_dir=folder, enable_progress_bar=False, enable_model_summary=False)
    model = OffloadedEasyMagpieTTSModel(recipe.model, trainer)
    trainer.fit(model)
    return model.eval(), float(trainer.callback_metrics["val_loss"])


def ask(model: Any, folder: Path, rounds: int = 3) -> list[Answer]:
    """Hum each tone to `model` `rounds` times, and leave the audio in `folder`."""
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
            max_steps=_MOST_FRAMES,
            **user_turn,
        )
        reply = audio[0, : lengths[0]].float().cpu()
        soundfile.write(folder / f"{index}-agent.wav", reply.numpy(), SAMPLE_RATE)
        answers.append(Answer(asked, tone_heard(reply), len(reply) // SAMPLES_PER_FRAME))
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


def _script(rng: random.Random) -> tuple[list[_Turn], int]:
    """The turns of one dialogue, and its length in frames. A negative wait is an overlap."""
    turns: list[_Turn] = []
    now = rng.choice((0, 0, 1, 3))
    for exchange in range(rng.randint(1, 3)):
        if exchange:
            now += rng.randint(-1, 6)
        if not exchange and rng.random() < 0.1:
            tone = _OPENING_TONE
        else:
            question = _Turn("user", rng.randrange(len(TONES)), now, now + rng.randint(3, 7))
            turns.append(question)
            tone, now = right_reply(question.tone), question.end + rng.choice((-1, 0, 0, 1, 3))
        turns.append(_Turn("agent", tone, now, now + REPLY_FRAMES))
        now += REPLY_FRAMES
    return turns, now + rng.randint(5, 15)


def _dialogue(name: str, turns: list[_Turn], frames: int, codes: np.ndarray) -> Cut:
    """`codes`, `[codebooks, sounds]`, are those of a frame of each tone, and then of silence."""
    silence = codes[:, [-1] * frames]
    agent = silence.copy()
    for turn in turns:
        if turn.speaker == "agent":
            agent[:, turn.start : turn.end] = codes[:, [turn.tone]]
    wave = io.BytesIO()
    soundfile.write(wave, _audio(turns, frames, "user"), SAMPLE_RATE, format="WAV")
    cut = Recording.from_bytes(wave.getvalue(), name).to_cut()
    cut.supervisions = _supervisions(name, turns, stereo=False)
    return cut.attach_tensor("target_codes", agent).attach_tensor("context_codes", silence[:, :REPLY_FRAMES])


def _audio(turns: list[_Turn], frames: int, who: str) -> np.ndarray:
    audio = torch.zeros(frames * SAMPLES_PER_FRAME)
    for speaker, tone, start, end in turns:
        if speaker == who:
            audio[start * SAMPLES_PER_FRAME : end * SAMPLES_PER_FRAME] = hum(tone, end - start)
    return audio.numpy()


def _supervisions(name: str, turns: list[_Turn], *, stereo: bool) -> list[SupervisionSegment]:
    return [
        SupervisionSegment(
            f"{name}-{index}",
            name,
            start * _FRAME_SECONDS,
            (end - start) * _FRAME_SECONDS,
            channel=_SPEAKERS.index(speaker) if stereo else 0,
            speaker=speaker,
            text=REPLY_TEXT if speaker == "agent" else None,
        )
        for index, (speaker, _, start, end) in enumerate(turns)
    ]


@torch.no_grad()
def _codes_of(audio: Tensor, codec: AudioCodecModel) -> np.ndarray:
    codes, _ = codec.encode(audio=audio[None], audio_len=torch.tensor([len(audio)]))
    return codes[0].numpy()
