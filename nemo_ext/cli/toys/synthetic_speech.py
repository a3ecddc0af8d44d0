"""A small formant synthesiser that speaks digits, so that demos and tests need no download."""

import wave
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nemo_ext.files import atomic_output
from nemo_ext.training.manifests.manifest import Utterance, write_manifest


class Phone(NamedTuple):
    seconds: float
    formants: tuple[float, float, float] = (500, 1500, 2500)
    voicing: float = 0.0
    hiss: float = 0.0
    hiss_hz: float = 4000


def _vowel(*formants: float, seconds: float = 0.14) -> Phone:
    return Phone(seconds, (formants[0], formants[1], formants[2]), voicing=1.0)


PHONES = {
    "iy": _vowel(280, 2250, 3000),
    "ih": _vowel(400, 1950, 2550, seconds=0.1),
    "eh": _vowel(540, 1800, 2480),
    "aa": _vowel(730, 1150, 2450),
    "ah": _vowel(630, 1200, 2400, seconds=0.11),
    "ao": _vowel(560, 850, 2400),
    "uw": _vowel(310, 880, 2250, seconds=0.16),
    "r": Phone(0.09, (420, 1200, 1600), voicing=0.7),
    "w": Phone(0.09, (300, 620, 2200), voicing=0.6),
    "n": Phone(0.1, (250, 1500, 2700), voicing=0.35),
    "v": Phone(0.07, (250, 1100, 2200), voicing=0.25, hiss=0.06, hiss_hz=2500),
    "z": Phone(0.1, (250, 1500, 2600), voicing=0.25, hiss=0.25, hiss_hz=5500),
    "s": Phone(0.12, hiss=0.35, hiss_hz=5800),
    "f": Phone(0.11, hiss=0.1, hiss_hz=2500),
    "th": Phone(0.11, hiss=0.08, hiss_hz=4200),
    "t": Phone(0.05, hiss=0.45, hiss_hz=3800),
    "k": Phone(0.05, hiss=0.4, hiss_hz=1900),
    "closure": Phone(0.05),
    "pause": Phone(0.12),
}

WORDS = {
    "zero": "z iy r ao uw",
    "one": "w ah n",
    "two": "closure t uw",
    "three": "th r iy iy",
    "four": "f ao r",
    "five": "f aa ih v",
    "six": "s ih closure k s",
    "seven": "s eh v ah n",
    "eight": "eh iy closure t",
    "nine": "n aa ih n",
}


def speak(text: str, rng: np.random.Generator, sample_rate: int = 16000) -> np.ndarray:
    """Say `text`, made of the keys of `WORDS`, in a voice drawn from `rng`. Returns float32 `[samples]`."""
    phones = [PHONES[name] for name in ["pause", *" ".join(f"{WORDS[word]} pause" for word in text.split()).split()]]
    tempo, tract, pitch = rng.uniform(0.85, 1.2), rng.uniform(0.92, 1.12), rng.uniform(95, 210)
    sizes = np.array([int(phone.seconds * tempo * rng.uniform(0.9, 1.1) * sample_rate) for phone in phones])
    ends = np.cumsum(sizes)
    time = np.arange(ends[-1])
    # Each phone holds its targets over its middle half and glides to the next.
    knots = np.stack([ends - 0.75 * sizes, ends - 0.25 * sizes], axis=1).ravel()

    def track(values: list[float]) -> np.ndarray:
        return np.interp(time, knots, np.repeat(values, 2)).astype(np.float32)

    f0 = pitch * np.linspace(1.1, 0.9, len(time))
    phase = (2 * np.pi * (np.cumsum(f0) / sample_rate % 1)).astype(np.float32)
    formants = [tract * track([phone.formants[index] for phone in phones]) for index in range(3)]
    voice = np.zeros(len(time), np.float32)
    for harmonic in range(1, int(min(3800, 0.45 * sample_rate) / pitch)):
        hertz = (harmonic * f0).astype(np.float32)
        gain = sum(0.6**index / (1 + ((hertz - centre) / 80) ** 2) for index, centre in enumerate(formants))
        voice += gain * np.sin(harmonic * phase)

    hiss = np.concatenate(
        [_hiss(size, phone.hiss_hz, rng, sample_rate) for size, phone in zip(sizes, phones, strict=True)]
    )
    speech = voice * track([phone.voicing for phone in phones]) + hiss * track([phone.hiss for phone in phones])
    speech *= rng.uniform(0.2, 0.6) / np.abs(speech).max()
    return (speech + 1e-3 * rng.standard_normal(len(time))).astype(np.float32)


def _hiss(size: int, centre: float, rng: np.random.Generator, sample_rate: int) -> np.ndarray:
    band = 1 / (1 + ((np.fft.rfftfreq(size, 1 / sample_rate) - centre) / 700) ** 2)
    noise = np.fft.irfft(np.fft.rfft(rng.standard_normal(size)) * band, size)
    return noise / noise.std()


def write_corpus(
    manifest: str | Path, utterances: int, *, seed: int = 0, max_words: int = 4, sample_rate: int = 16000
) -> Path:
    """Write `utterances` strings of spoken digits as WAV files beside `manifest`, and list them in it."""
    manifest = Path(manifest).absolute()
    folder = manifest.with_name(f"{manifest.stem}-audio")
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    entries = []
    for index in range(utterances):
        text = " ".join(rng.choice(list(WORDS), rng.integers(1, max_words + 1)))
        samples = speak(text, rng, sample_rate)
        path = folder / f"{index:05d}.wav"
        with atomic_output(path) as partial, wave.open(str(partial), "wb") as wav:
            wav.setparams((1, 2, sample_rate, len(samples), "NONE", ""))
            wav.writeframes((samples * 32767).astype("<i2").tobytes())
        entries.append(Utterance(path, len(samples) / sample_rate, text))
    return write_manifest(manifest, entries)
