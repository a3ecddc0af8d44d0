import pytest
import torch

from nemo_ext.cli.bench.kernels.contenders import triangular_filters
from nemo_ext.ops.log_mel import log_mel
from nemo_ext.ops.log_mel.reference import LogMelOptions
from nemo_ext.ops.normalize.options import PER_FEATURE
from tests.support.signals import float64_log_mel, noise
from tests.support.slow_targets import slow_in_the_interpreter

target = slow_in_the_interpreter()

WINDOW, FILTERS = torch.hann_window(400, periodic=False), triangular_filters(40, 512, 16000)


def run(target, audio, lengths, window=WINDOW, filters=FILTERS, dtype=torch.float32, **options):
    tensors = (tensor.to(target.device) for tensor in (audio, lengths, window, filters))
    features, frames = log_mel(*tensors, LogMelOptions(**options), dtype=dtype, backend=target.backend)
    return features.cpu(), frames.cpu()


@pytest.mark.parametrize(
    ("n_fft", "taps", "hop", "power"),
    [
        (32, 31, 50, 2),
        (64, 64, 17, 1),
        (256, 201, 80, 2),
        (512, 400, 160, 2),
        (1024, 1024, 256, 1),
        (2048, 2048, 512, 1),
    ],
)
def test_features_match_float64(target, n_fft, taps, hop, power):
    audio, lengths = 0.1 * noise(2, 70 * hop + 3), torch.tensor([70 * hop + 3, 33 * hop])
    window, filters = torch.hamming_window(taps), triangular_filters(20, n_fft, 16000)
    features, frames = run(
        target, audio, lengths, window, filters, n_fft=n_fft, hop=hop, pad=n_fft // 2, power=float(power)
    )
    assert frames.tolist() == [70, 33]
    for row in range(2):
        expected = float64_log_mel(audio[row, : lengths[row]], window, filters, n_fft, hop, power=power)
        torch.testing.assert_close(features[row, :, : frames[row]].double(), expected, atol=2e-3, rtol=0)
        assert not features[row, :, frames[row] :].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("normalize", [0, PER_FEATURE])
def test_narrow_output_is_the_float64_result_rounded(target, dtype, normalize):
    audio, lengths = 0.1 * noise(1, 8000), torch.tensor([8000])
    expected = float64_log_mel(audio[0], WINDOW, FILTERS, 512, 160)
    if normalize:
        expected = (expected - expected.mean(1, keepdim=True)) / (expected.std(1, keepdim=True) + 1e-5)
    features, _ = run(target, audio, lengths, dtype=dtype, normalize=normalize)
    assert features.dtype == dtype
    torch.testing.assert_close(features[0, :, :-1].double(), expected, atol=2e-3, rtol=torch.finfo(dtype).eps)


def test_a_nan_in_the_audio_is_not_hidden(target):
    audio = noise(1, 3200)
    audio[0, 1600] = torch.nan
    features, _ = run(target, audio, torch.tensor([3200]))
    assert features[0, :, 10].isnan().all()
    assert features[0, :, :8].isfinite().all()


def test_dither_is_white_gaussian_noise_of_the_asked_level(target):
    """Through unit filters and no logarithm, noise of deviation d gives exponential bins with mean d² Σw²."""
    torch.manual_seed(0)
    audio, lengths, identity = torch.zeros(2, 64 * 400), torch.tensor([64 * 400] * 2), torch.eye(33).unsqueeze(0)
    settings = {"n_fft": 64, "hop": 64, "pad": 32, "preemph": 0.0, "dither": 0.5, "log": False}
    power = run(target, audio, lengths, torch.ones(64), identity, **settings)[0][:, 1:-1, 1:400] / (0.25 * 64)
    assert power.mean().item() == pytest.approx(1, abs=0.03)
    assert power.std().item() == pytest.approx(1, abs=0.05)
    assert (power.mean((0, 2)) - 1).abs().max() < 0.16
    assert torch.corrcoef(power.flatten(1))[0, 1].abs() < 0.04

    # A window of one tap reads single samples, whose fourth moment is 3 only if they are Gaussian.
    settings |= {"hop": 1, "n_fft": 32, "pad": 16}
    squares = run(target, audio[:1, :6000], lengths[:1], torch.ones(1), torch.eye(17)[None, :1], **settings)[0] / 0.25
    assert squares.square().mean().item() == pytest.approx(3, abs=0.4)


def test_dither_comes_before_pre_emphasis_and_overlapping_frames_share_it(target):
    torch.manual_seed(0)
    audio, lengths, filters = torch.zeros(1, 6000), torch.tensor([6000]), torch.eye(257)[None, [4, 250]]
    power = run(target, audio, lengths, filters=filters, hop=4, dither=1.0, log=False)[0][0, :, 60:-60]
    assert power[1].mean() / power[0].mean() > 100  # |1 - 0.97 z|² is 3.9 near Nyquist and 0.003 at bin 4
    assert (power[1] / power[1].mean()).sqrt().diff().abs().max() < 0.25  # fresh noise in any frame would jump


def test_dither_follows_the_seed_and_is_fresh_on_every_call(target):
    def dithered():
        return run(target, torch.zeros(1, 800), torch.tensor([800]), dither=1e-2)[0]

    torch.manual_seed(1)
    first, second = dithered(), dithered()
    torch.manual_seed(1)
    assert torch.equal(first, dithered())
    assert not torch.equal(first, second)


def test_strided_audio_and_lengths_are_read_correctly(target):
    audio, lengths = (
        noise(3200, 4).to(target.device).T[::2, 1:],
        torch.tensor([3000, 0, 1700, 0], device=target.device)[::2],
    )
    features, _ = run(target, audio, lengths)
    expected = float64_log_mel(audio[1, :1700].cpu(), WINDOW, FILTERS, 512, 160)
    torch.testing.assert_close(features[1, :, :10].double(), expected, atol=2e-3, rtol=0)


def test_filters_that_do_not_fit_the_fft_are_refused(target):
    with pytest.raises(ValueError, match="n_fft=1024 does not fit"):
        run(target, noise(1, 3200), torch.tensor([3200]), n_fft=1024)
