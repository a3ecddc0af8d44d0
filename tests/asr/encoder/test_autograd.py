"""What scripts do around a backward pass."""

import copy

import pytest
import torch

from tests.asr.encoder.pairs import assert_same, features_for, loss_of, packed_copy, state_of, step, stock_encoder

DROPOUT = {"dropout": 0.2, "dropout_att": 0.2}


def penalty_gradients(encoder, features, lengths):
    """Of a gradient penalty, as in WGAN-GP or MAML."""
    torch.manual_seed(0)
    inputs = [features.clone().requires_grad_(), *encoder.parameters()]
    first = torch.autograd.grad(loss_of(*encoder(audio_signal=inputs[0], length=lengths)), inputs, create_graph=True)
    second = torch.autograd.grad(sum(each.square().sum() for each in first), inputs, materialize_grads=True)
    return first, second, state_of(encoder)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "options", [{"subsampling_factor": 8}, {"untie_biases": False, "conv_norm_type": "layer_norm"}], ids=str
)
@pytest.mark.parametrize("is_training", [True, False])
def test_a_second_derivative_is_stocks(options, recompute, is_training):
    stock = stock_encoder(**options).train(is_training)
    ours, batch = packed_copy(stock, recompute=recompute), features_for(stock, [50, 0, 19])
    torch.testing.assert_close(penalty_gradients(ours, *batch), penalty_gradients(stock, *batch), rtol=1e-7, atol=1e-6)


def test_a_gradient_that_keeps_its_graph_has_the_masks_of_the_forward_pass(target):
    ours = packed_copy(stock_encoder(torch.float32, n_layers=1, **DROPOUT).to(target.device), target.backend)
    features, lengths = features_for(ours, [50, 19])
    loss, weights = loss_of(*ours(audio_signal=features, length=lengths)), list(ours.parameters())
    gradients = [
        torch.autograd.grad(loss, weights, retain_graph=True, create_graph=each) for each in (False, True, False)
    ]
    assert_same(gradients[0], gradients[1], tolerance=2e-2 if target.device == "cuda" else 1e-4)
    assert_same(gradients[0], gradients[2], tolerance=0)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_backward_pass_under_autocast_keeps_the_forward_passs_precision(target, recompute):
    stock = stock_encoder(torch.float32, n_layers=1).to(target.device)
    ours, (features, lengths) = packed_copy(stock, target.backend, recompute), features_for(stock, [50, 19])
    loss = loss_of(*ours(audio_signal=features, length=lengths))
    with torch.autocast(target.device, torch.bfloat16):
        loss.backward()
    step(stock, features, lengths)
    # Subsampling's projection is stock's own module, whose backward pass autocast does reach.
    assert_same(state_of(ours.layers), state_of(stock.layers), tolerance=2e-2 if target.device == "cuda" else 1e-4)


def test_recomputation_ignores_what_happens_to_the_module_before_backward():
    stock, results = stock_encoder(**DROPOUT), []
    features, lengths = features_for(stock, [50, 19])
    for recompute in (False, True):
        ours = packed_copy(stock, recompute=recompute)
        torch.manual_seed(0)
        loss = loss_of(*ours(audio_signal=features, length=lengths))
        for layer in ours.eval().layers:
            layer.dropout.p, layer.norm_conv.eps, layer.fc_factor = 0.5, 1.0, 1.0
        loss.backward()
        results.append(state_of(ours))
    assert_same(*results, tolerance=0)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_functional_call_differentiates_the_weights_that_it_was_given(recompute):
    stock, gradients = stock_encoder(), []
    features, lengths = features_for(stock, [50, 19])
    for encoder in (packed_copy(stock, recompute=recompute), copy.deepcopy(stock)):
        weights = {name: (1.5 * weight).detach().requires_grad_() for name, weight in stock.named_parameters()}
        output = torch.func.functional_call(encoder, weights, kwargs={"audio_signal": features, "length": lengths})
        gradients.append(torch.autograd.grad(loss_of(*output), list(weights.values())))
    assert_same(*gradients)


def test_a_weight_that_changes_before_backward_is_an_error_as_in_stock():
    ours = packed_copy(stock_encoder(), recompute=True)
    features, lengths = features_for(ours, [50, 19])
    loss = loss_of(*ours(audio_signal=features, length=lengths))
    with torch.no_grad():
        ours.layers[0].feed_forward1.linear1.weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
