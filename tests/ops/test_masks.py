import pytest
import torch

from nemo_ext.ops.masks import apply_masks
from nemo_ext.ops.masks.reference import Masks
from tests.support.signals import noise

LENGTHS = [300, 150]
# Two time masks, a frequency mask and two rectangles a row, some reaching outside it.
BOXES = [
    [[0, 20, 257, 259], [0, 20, -4, 3], [17, 25, 0, 300], [2, 5, 120, 140], [4, 4, 0, 9]],
    [[0, 20, 140, 170], [0, 20, 9, 9], [-2, 1, 0, 300], [15, 18, 100, 999], [3, 9, 200, 220]],
]


def run(target, features, **options):
    masks = Masks(torch.tensor(BOXES, dtype=torch.int32, device=target.device), 2, 1)
    return apply_masks(features, torch.tensor(LENGTHS, device=target.device), masks, backend=target.backend, **options)


def sliced(features, fills):
    expected = features.detach().cpu().clone()
    for row, boxes in enumerate(BOXES):
        for low, high, start, stop in boxes:
            expected[row, max(low, 0) : high, max(start, 0) : min(stop, LENGTHS[row])] = fills[row]
    return expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("inplace", [False, True])
def test_boxes_are_filled_and_nothing_else_changes(target, dtype, inplace):
    features = noise(2, 20, 300).to(target.device, dtype)
    before, expected = features.clone(), sliced(features, [-1.3, -1.3])
    result = run(target, features, fill=-1.3, inplace=inplace)
    assert torch.equal(result.cpu(), expected)
    assert result is features if inplace else torch.equal(features, before)


def test_each_row_may_have_its_own_fill(target):
    features = noise(2, 20, 300).to(target.device)
    result = run(target, features, fill=torch.tensor([4.0, 5.0], device=target.device))
    assert torch.equal(result.cpu(), sliced(features, [4, 5]))


def test_a_transposed_input_is_masked_in_place(target):
    features = noise(2, 300, 20).to(target.device).transpose(1, 2)
    expected = sliced(features, [0, 0])
    run(target, features, inplace=True)
    assert torch.equal(features.cpu(), expected)


@pytest.mark.parametrize("inplace", [False, True])
def test_gradients_pass_through_the_kept_cells(target, inplace):
    features, upstream = noise(2, 20, 300).to(target.device).requires_grad_(), noise(2, 20, 300, seed=1)
    run(target, features, fill=2.0, inplace=inplace).backward(upstream.to(target.device))
    assert torch.equal(features.grad.cpu(), sliced(upstream, [0, 0]))


def test_autograd_notices_a_saved_tensor_masked_in_place(target):
    features, weight = noise(2, 20, 300).to(target.device), torch.ones(1, device=target.device, requires_grad=True)
    loss = (features * weight).sum()
    run(target, features, inplace=True)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()
