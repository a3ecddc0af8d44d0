"""Small inputs, and float64 answers for them. All but `speech` need only torch."""

import functools

import torch
from torch.nn.functional import pad


@functools.cache
def _spoken(text, sample_rate):
    import numpy as np

    from nemo_ext.cli.toys.synthetic_speech import speak

    return torch.from_numpy(speak(text, np.random.default_rng(len(text)), sample_rate))


def padded(rows, value=0.0):
    audio = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)
    return audio, torch.tensor([len(row) for row in rows])


def speech(texts=("six two", "one"), sample_rate=16000, padding=0.0):
    return padded([_spoken(text, sample_rate) for text in texts], padding)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def valid_cells(lengths, frames):
    return torch.arange(frames) < lengths.cpu().view(-1, 1, 1)


def float64_log_mel(samples, window, filters, n_fft, hop, preemph=0.97, power=2, guard=2**-24):
    """One unpadded row's `[mels, valid frames]`."""
    samples, margin = samples.double(), (n_fft - len(window)) // 2
    signal = pad(torch.cat([samples[:1], samples[1:] - preemph * samples[:-1]]), (n_fft // 2, n_fft // 2))
    frames = signal.unfold(0, n_fft, hop)[: len(samples) // hop] * pad(window, (margin, n_fft - len(window) - margin))
    return (filters[0].double() @ torch.fft.rfft(frames).abs().T ** power + guard).log()
