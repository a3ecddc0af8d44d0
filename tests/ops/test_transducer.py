"""The oracle is a float64 sum over a list of all alignments; for long rows, the forward algorithm in float64."""

import functools

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from nemo_ext.errors import InputError
from nemo_ext.ops.transducer import Variant, function, load, probe, reference
from nemo_ext.ops.transducer.settings import RELU, SIGMOID, TANH, HiddenLayer
from tests.support.transducer_cases import (
    alignments,
    assert_same,
    enumerated,
    forward_algorithm,
    fused,
    fused_losses,
    make_case,
    relative_error,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter

TDT = {"durations": (0, 1, 2, 4), "sigma": 0.05}
KINDS = pytest.mark.parametrize("kind", [{}, TDT], ids=["rnnt", "tdt"])


@pytest.mark.parametrize("backend", ["numba", "torch"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(st.integers(1, 5), st.integers(0, 3)), min_size=1, max_size=3),
    durations=st.lists(st.integers(0, 6), max_size=4, unique=True).filter(lambda each: each != [0]),
    activation=st.sampled_from([RELU, SIGMOID, TANH]),
    vocabulary=st.integers(1, 40),
    width=st.integers(3, 40),
    seed=st.integers(0, 99),
)
def test_loss_and_gradients_are_those_of_the_sum_over_all_alignments(backend, rows, durations, **sizes):
    assume(all(any(alignments(frames, tokens, durations)) for frames, tokens in rows))
    case = make_case(*zip(*rows, strict=True), durations=tuple(durations), sigma=0.03, **sizes)
    assert_same(fused(case, (backend, "cpu")), enumerated(case))


@pytest.mark.parametrize(("kind", "activation"), [({}, SIGMOID), (TDT, RELU), (TDT, TANH)])
def test_an_empty_transcript_one_frame_and_more_tokens_than_frames_across_tiles(target, kind, activation, monkeypatch):
    monkeypatch.setattr(function, "TILE_VALUES", dict.fromkeys(function.TILE_VALUES, 12_000))
    case = make_case([3, 1, 2, 1], [0, 2, 3, 0], vocabulary=600, width=170, activation=activation, **kind)
    assert_same(fused(case, target), enumerated(case))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_dtypes_lose_only_their_own_rounding(target, dtype):
    case = make_case([4, 2], [2, 1], vocabulary=40, width=24, **TDT)
    case = case._replace(inputs=[each.to(dtype).float() for each in case.inputs])
    eps = torch.finfo(dtype).eps
    assert_same(fused(case, target, dtype=dtype), enumerated(case), loss=eps, gradients=2 * eps)


def test_dropout_masks_are_the_same_in_both_passes_and_on_every_backend(target):
    case = make_case([3, 2], [2, 1], activation=TANH, dropout=0.4, width=20, **TDT)

    def losses(*leaves):
        torch.manual_seed(1)
        return fused_losses(case, leaves, "torch")

    leaves = [each.to(target.device, torch.float64).requires_grad_() for each in case.inputs]
    assert torch.autograd.gradcheck(losses, leaves, fast_mode=True, nondet_tol=1e-12)
    torch.manual_seed(1)
    expected = fused(case, ("torch", target.device), dtype=torch.float64)
    torch.manual_seed(1)
    assert_same(fused(case, target), expected)
    assert relative_error(fused(case, ("torch", target.device))[0], expected[0]) > 1e-3


def test_dropout_drops_its_share_of_units_independently():
    cells, width, ones = 4000, 640, torch.ones(1, 640)
    table = torch.zeros(cells, 4, dtype=torch.int64)
    table[:, 3] = torch.randint(2**32, (cells,), generator=torch.Generator().manual_seed(0))
    load("numba").hidden_forward(hidden := torch.empty(cells, width), ones, ones * 0, table, HiddenLayer(RELU, 0.2))
    assert hidden.unique().tolist() == [0, 1.25]
    assert hidden.mean() == pytest.approx(1, abs=4 * 0.5 / (cells * width) ** 0.5)
    for samples in (hidden.T, hidden[:width]):
        correlations = torch.corrcoef(samples).fill_diagonal_(0) * samples.shape[1] ** 0.5
        assert correlations.std() == pytest.approx(1, abs=0.02)
        assert correlations.abs().max() < 6


def test_a_row_that_ignores_durations_takes_the_rnnt_loss_of_its_tokens(target):
    case = make_case([4, 3], [2, 2], **TDT)
    tokens_only = case._replace(
        inputs=[*case.inputs[:2], *(each[: case.classes] for each in case.inputs[2:])],
        settings=case.settings._replace(durations=()),
    )
    second = torch.tensor([0.0, 1.0])
    actual, expected = (
        fused(case, target, ignores_durations=[False, True], upstream=second),
        enumerated(tokens_only, second),
    )
    expected[0][0] = enumerated(case)[0][0]
    assert not actual[3][case.classes :].any()
    assert_same([*actual[:3], *(each[: case.classes] for each in actual[3:])], expected)


@functools.cache
def trained(is_tdt):
    case = make_case([40, 25], [12, 6], vocabulary=12, width=48, **({"durations": (0, 1, 2, 4)} if is_tdt else {}))
    leaves = [each.clone().requires_grad_() for each in case.inputs]
    optimizer = torch.optim.Adam(leaves, 0.1, betas=(0.8, 0.9))
    while (loss := fused_losses(case, leaves).sum()) > 2e-3:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return case._replace(inputs=[each.detach() for each in leaves])


def kept_share(case):
    losses = fused_losses(case, [each.clone().requires_grad_() for each in case.inputs])
    return len(losses.grad_fn.saved_tensors[-1]) / int((case.frames * (case.tokens + 1)).sum())


def with_tolerance(case, tolerance):
    return case._replace(settings=case.settings._replace(tolerance=tolerance))


@pytest.mark.parametrize("is_tdt", [False, True])
@pytest.mark.parametrize("tolerance", [0, 1e-7])
def test_the_small_gradients_of_trained_weights_stay_exact(is_tdt, tolerance):
    case = with_tolerance(trained(is_tdt), tolerance)
    assert_same(fused(case), forward_algorithm(case))
    assert not tolerance or kept_share(case) < 0.6


@KINDS
@pytest.mark.parametrize("tolerance", [1e-7, 1e-4, 1e-1])
def test_what_is_skipped_is_under_the_tolerance_of_the_logits_gradient(kind, tolerance):
    # With a one-hot hidden layer for each frame, the weight's gradient is the logits', summed over positions.
    case = with_tolerance(make_case([60], [20], width=60, **kind), tolerance)
    case.inputs[:3] = torch.eye(60)[None], torch.zeros(1, 21, 60), case.inputs[2] * 8
    sparse, dense = fused(case, dtype=torch.float64)[3], forward_algorithm(case)[3]
    assert (sparse - dense).abs().sum() <= tolerance * dense.abs().sum()
    assert kept_share(case) < 0.9


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_bad_row_spoils_only_its_own_gradients_and_padding_spoils_nothing(target, poison):
    case = make_case([4, 3, 2], [2, 1, 1], **TDT)
    expected = enumerated(case, torch.tensor([1.0, 0.0, 1.0]))
    case.inputs[0][1, 0] = case.inputs[0][2, 2:] = case.inputs[1][2, 2:] = poison
    case.targets[2, 1] = 10**6
    actual = fused(case, target, upstream=torch.ones(3))
    assert actual[0][1].isnan() and actual[1][1, :3].isnan().all()
    assert_same(*([*(each[::2] for each in all_five[:3]), *all_five[3:]] for all_five in (actual, expected)))


def test_rows_without_frames_cost_nothing(target):
    case = make_case([0, 3, 0], [1, 1, 0], **TDT)
    alone = case._replace(inputs=[case.inputs[0][1:2], case.inputs[1][1:2], *case.inputs[2:]])
    alone = alone._replace(frames=case.frames[1:2], tokens=case.tokens[1:2], targets=case.targets[1:2])
    losses, *_, weight, bias = fused(case, target, upstream=torch.ones(3))
    assert losses[::2].tolist() == [0, 0]
    assert_same([losses[1:2], weight, bias], [enumerated(alone, torch.ones(1))[index] for index in (0, 3, 4)])
    assert not any(each.any() for each in fused(case._replace(frames=torch.zeros(3)), target))


@pytest.mark.parametrize("token", [-1, 6, 7, 10**9])
def test_a_token_outside_the_vocabulary_is_named(token):
    case = make_case([3, 3], [2, 2], **TDT)
    case.targets[1, 0] = token
    with pytest.raises(InputError, match=f"token 0 of transcript 1 is {token}, outside the vocabulary of 6"):
        fused(case)


@pytest.mark.parametrize(
    "change",
    [{"frames": [4, 1]}, {"frames": [-1, 1]}, {"tokens": [3, 1]}, {"tokens": [1, -1]}, {"tokens": [1]}],
    ids=str,
)
def test_lengths_that_do_not_fit_are_refused(change):
    with pytest.raises(InputError, match="lengths"):
        fused(make_case([3, 3], [2, 2])._replace(**{name: torch.tensor(value) for name, value in change.items()}))


def test_what_is_kept_for_backward_does_not_grow_with_the_vocabulary():
    def kept_bytes(vocabulary):
        case = with_tolerance(make_case([20, 9], [6, 3], vocabulary=vocabulary), 0)
        losses = fused_losses(case, [each.requires_grad_() for each in case.inputs])
        return sum(each.nbytes for each in losses.grad_fn.saved_tensors) - sum(x.nbytes for x in case.inputs[2:])

    assert kept_bytes(2000) == kept_bytes(5)


def test_threads_share_the_work_without_changing_the_result(set_threads):
    case, outcomes = make_case([60, 45], [20, 12], vocabulary=100, width=400, dropout=0.1, **TDT), []
    for threads in (1, 3):
        set_threads(threads)
        torch.manual_seed(0)
        outcomes.append(fused(case))
    assert_same(*outcomes, loss=1e-6, gradients=1e-5)


@pytest.mark.parametrize("broken", ["summarize", "summarize_backward", "hidden_backward", "hidden_forward"])
def test_the_probe_notices_a_kernel_that_is_wrong(broken):
    class Faulty:
        def __getattr__(self, name):
            def run(written, *others):
                result = getattr(reference, name)(written, *others)
                if name == broken:
                    (written[1] if isinstance(written, tuple) else written)[:, 0] *= 1.5
                return result

            return run

    with pytest.raises(AssertionError, match="off by"):
        probe(Faulty(), torch.device("cpu"), Variant(RELU, torch.float32))
