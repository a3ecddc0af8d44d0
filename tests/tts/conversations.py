"""Small lhotse conversations whose samples and codes tell where they came from."""

import numpy as np
import soundfile
from lhotse import CutSet, Recording, SupervisionSegment

RATE, HOP = 16_000, 320
TURNS = (("User", 0.0, 0.2, None), ("agent", 0.2, 0.2, "hi"), ("user", 0.5, 0.2, None), ("Assistant", 0.7, 0.3, "bye"))
UTTERANCE = (("| Language:en Dataset:books Speaker:7 |", 0.0, 1.0, "hello"),)
USER_AUDIO = np.linspace(0, 0.5, RATE, dtype=np.float32)
AGENT_AUDIO = -USER_AUDIO
CODES = np.arange(100).reshape(2, 50)


def recording(path, audio, rate=RATE):
    soundfile.write(path, audio, rate, subtype="FLOAT")
    return Recording.from_file(path)


def write_shar(folder, cuts):
    (folder / "shar").mkdir()
    fields = {"recording": "wav", "target_codes": "numpy", "context_codes": "numpy"}
    CutSet(cuts).to_shar(folder / "shar", fields=fields)
    return str(folder / "shar")


def conversation(folder, turns=TURNS, *, name="talk", cached=True, stereo=False):
    """One second, with `turns` of (speaker, start, duration, text)."""
    audio = np.stack([AGENT_AUDIO, USER_AUDIO], axis=1) if stereo else USER_AUDIO
    cut = recording(folder / f"{name}.wav", audio).to_cut()
    cut.supervisions = [
        SupervisionSegment(
            f"{name}-{index}", name, start, duration, int(stereo and text is None), text=text, speaker=speaker
        )
        for index, (speaker, start, duration, text) in enumerate(turns)
    ]
    if not stereo:
        cut.target_audio = recording(folder / f"{name}-agent.wav", AGENT_AUDIO)
    if cached:
        cut = cut.attach_tensor("target_codes", CODES, frame_shift=HOP / RATE, temporal_dim=1)
    return cut.attach_tensor("context_codes", CODES[:, :5])
