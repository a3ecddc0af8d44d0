import pytest
import torch

from nemo_ext import normalize_batch
from nemo_ext.ops.backend import BackendError
from tests.support.signals import noise

FIXED = {"fixed_mean": [-8.0, -7.0, 0.5, 2.0, 3.0], "fixed_std": [1.0, 2.0, 0.5, 3.0, 4.0]}


def run(target, features, lengths, kind):
    results = normalize_batch(features.to(target.device), lengths.to(target.device), kind, backend=target.backend)
    return [result.cpu() for result in results]


def float64_normalized(row, kind):
    row = row.double()
    if kind == FIXED:
        return (row - torch.tensor(FIXED["fixed_mean"])[:, None]) / torch.tensor(FIXED["fixed_std"])[:, None]
    deviation, mean = torch.std_mean(row, dim=1 if kind == "per_feature" else (0, 1), keepdim=True)
    return (row - mean) / (deviation + 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["per_feature", "all_features", FIXED], ids=["per_feature", "all_features", "fixed"])
def test_valid_frames_match_float64_whatever_the_padding_holds(target, kind, dtype):
    features, lengths = (3 * noise(3, 5, 2500) - 8 + noise(1, 5, 1)).to(dtype), torch.tensor([2500, 1031, 2])
    features[1:, :, 1031:] = torch.nan
    result, _, _ = run(target, features, lengths, kind)
    assert result.dtype == dtype
    for row, length in enumerate(lengths):
        expected = float64_normalized(features[row, :, :length], kind)
        torch.testing.assert_close(result[row, :, :length].double(), expected, atol=1e-5, rtol=torch.finfo(dtype).eps)


@pytest.mark.parametrize("kind", ["per_feature", "all_features"])
def test_a_constant_becomes_exactly_zero(target, kind):
    result, _, _ = run(target, torch.full((2, 3, 1001), -16.635532), torch.tensor([1001, 333]), kind)
    assert not result.any()


@pytest.mark.parametrize("kind", ["per_feature", "all_features"])
def test_rows_of_no_or_one_frame_give_finite_results(target, kind):
    results = run(target, noise(4, 3, 9), torch.tensor([0, 1, -5, 99]), kind)
    assert all(result.isfinite().all() for result in results)


def test_a_first_frame_far_from_the_rest_costs_no_accuracy(target):
    features = 1e-3 * noise(1, 1, 20000)
    features[0, 0, 0] = -16
    result, _, _ = run(target, features, torch.tensor([20000]), "per_feature")
    torch.testing.assert_close(result[0].double(), float64_normalized(features[0], "per_feature"), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("kind", ["per_feature", "all_features", FIXED], ids=["per_feature", "all_features", "fixed"])
def test_gradients_are_right(kind):
    features = noise(2, 5, 6).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: normalize_batch(x, torch.tensor([6, 4]), kind)[0], features)


def test_a_named_kernel_refuses_to_drop_gradients():
    with pytest.raises(BackendError, match="lacks gradients"):
        normalize_batch(noise(1, 2, 6).requires_grad_(), torch.tensor([6]), "per_feature", backend="numba")


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({"fixed_mean": [0, 1], "fixed_std": [1, 1]}, "2 values, but there are 5"),
        ({"fixed_mean": [0] * 5, "fixed_std": [1]}, "two lists of numbers of one length"),
        ({"fixed_mean": [0] * 5, "fixed_std": [0] * 5}, "fixed_std above 0"),
    ],
)
def test_unusable_fixed_statistics_are_refused(fixed, message):
    with pytest.raises(ValueError, match=message):
        normalize_batch(noise(3, 5, 6), torch.tensor([6, 6, 6]), fixed)
