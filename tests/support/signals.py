"""Small inputs, and float64 answers for them, with nothing but torch and numpy."""

import functools

import numpy as np
import torch

from nemo_ext.data.synthetic_speech import speak


@functools.cache
def _spoken(text, sample_rate):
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
    samples = samples.double().numpy()
    signal = np.pad(np.append(samples[:1], samples[1:] - preemph * samples[:-1]), n_fft // 2)
    taper = np.zeros(n_fft)
    taper[(n_fft - len(window)) // 2 :][: len(window)] = window.double().numpy()
    frames = np.lib.stride_tricks.sliding_window_view(signal, n_fft)[::hop][: len(samples) // hop]
    spectrum = np.abs(np.fft.rfft(frames * taper)) ** power
    return torch.from_numpy(np.log(filters[0].double().numpy() @ spectrum.T + guard))
