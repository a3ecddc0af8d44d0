"""Utterances of realistic lengths, cut from a pool of speech."""

from pathlib import Path

import numpy as np
import soundfile
from nemo.collections.asr.parts.preprocessing.segment import AudioSegment

from nemo_ext.cli.toys.synthetic_speech import write_corpus
from nemo_ext.training.manifests.manifest import Utterance, read_manifest, sample_of, write_manifest

SAMPLE_RATE = 16_000
# One character for each token, so that no tokenizer has to be trained.
VOCABULARY = [" ", *(chr(0x4E00 + index) for index in range(1023))]

_TOKENS_A_SECOND = 4
_POOLED_UTTERANCES = 40


def write_utterances(folder: Path, speech: Path | None, count: int) -> Path:
    """Log-normal durations with a mean near 7 s, as in LibriSpeech's dev sets. No step's time depends on the text."""
    sources = sample_of(read_manifest(speech or write_corpus(folder / "digits.json", 12)), _POOLED_UTTERANCES)
    pool = np.concatenate(
        [AudioSegment.from_file(str(each.audio), SAMPLE_RATE, channel_selector="average").samples for each in sources]
    )
    generator = np.random.default_rng(0)
    utterances = []
    for index, seconds in enumerate(generator.lognormal(np.log(6.3), 0.47, count).clip(1.5, 16.7).round(2)):
        samples = pool.take(generator.integers(len(pool)) + np.arange(round(seconds * SAMPLE_RATE)), mode="wrap")
        soundfile.write(path := folder / f"{index}.wav", samples, SAMPLE_RATE)
        text = "".join(generator.choice(VOCABULARY[1:], round(_TOKENS_A_SECOND * seconds)))
        utterances.append(Utterance(path, float(seconds), text))
    return write_manifest(folder / "utterances.json", utterances)
