"""The feature `optimizer`, against stock's Adam and AdamW."""

import copy
from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from nemo.collections.common.callbacks import EMA

from nemo_ext import Accelerate
from nemo_ext.cli.measuring.tally import Tally
from nemo_ext.errors import InputError
from nemo_ext.switch.optimizer import fused_updates
from tests.switch.jobs import fit, model_of, verdicts

ONLY_THE_OPTIMIZER = dict.fromkeys(("front_end", "spec_augment", "encoder"), False)


def adam_model(corpus, name="adamw", encoder=None, **options):
    schedule = {"name": "CosineAnnealing", "warmup_steps": 1, "max_steps": 12}
    optim = {"name": name, "lr": 1e-2, "weight_decay": 0.1, "eps": 1e-4, "sched": schedule}
    return model_of("ctc", corpus, spec_augment=None, encoder=encoder or {}, optim=optim | options)


def fused_count(tally):
    return sum(launch.name.startswith("_fused_adam") for launch in tally.launches)


def scaled():
    """The first step overflows, and the scaler must skip it."""
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-125)
    return {"plugins": [MixedPrecision("16-mixed", "cuda", scaler)]}  # CUDA's autocast leaves a CPU in float32


@pytest.mark.filterwarnings("ignore:.*CUDA is not available", "ignore:Detected call of")
@pytest.mark.parametrize(("name", "trainer", "updates"), [("adam", dict, 3), ("adamw", dict, 3), ("adamw", scaled, 2)])
def test_it_gives_stocks_weights_and_state_with_clipping_and_a_scaler(corpus, name, trainer, updates):
    stock, ours = adam_model(corpus, name), adam_model(corpus, name)
    fit(stock, gradient_clip_val=0.1, **trainer())
    with Tally() as tally:
        _, log = fit(ours, Accelerate(**ONLY_THE_OPTIMIZER), gradient_clip_val=0.1, **trainer())
    assert verdicts(log)["optimizer"] == "on" and fused_count(tally) == updates
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    actual, expected = (model.trainer.optimizers[0].state_dict() for model in (ours, stock))
    assert actual["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(actual["state"], expected["state"])


def test_a_checkpoint_from_the_middle_of_a_step_is_stocks_and_resumes_either_way(corpus, tmp_path):
    path = tmp_path / "run.ckpt"
    saver = LambdaCallback(on_before_optimizer_step=lambda trainer, *_: trainer.save_checkpoint(path))
    fit(adam_model(corpus), Accelerate(**ONLY_THE_OPTIMIZER), saver)
    assert torch.load(path, weights_only=False)["optimizer_states"][0]["param_groups"][0]["fused"] is None
    expected, _ = fit(adam_model(corpus), checkpoint=path, max_steps=5)
    with Tally() as tally:
        actual, _ = fit(adam_model(corpus), Accelerate(**ONLY_THE_OPTIMIZER), checkpoint=path, max_steps=5)
    assert actual == pytest.approx(expected, rel=1e-5) and fused_count(tally) == len(actual) > 1


def test_it_works_beneath_nemos_moving_average(corpus):
    stock, ours = adam_model(corpus), adam_model(corpus)
    fit(stock, EMA(0.5))
    with Tally() as tally:
        fit(ours, EMA(0.5), Accelerate(**ONLY_THE_OPTIMIZER))
    assert fused_count(tally) == 3
    torch.testing.assert_close(*(model.trainer.optimizers[0].ema_params for model in (ours, stock)))


@pytest.mark.parametrize(
    ("options", "precision", "reason"),
    [
        ({"name": "novograd"}, "32-true", "Novograd, not torch's Adam"),
        ({"foreach": False}, "32-true", "sets foreach=False itself"),
        ({}, "bf16-true", "torch.bfloat16"),
    ],
)
def test_another_optimizer_is_skipped_unless_named(corpus, options, precision, reason):
    model = adam_model(corpus, **options)
    with pytest.raises(InputError, match=f"optimizer was asked for by name.*{reason}"):
        fit(model, Accelerate(optimizer=True, **ONLY_THE_OPTIMIZER), precision=precision)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_gradient_in_another_layout_gets_stocks_update_and_the_counts_are_saved_on_the_host(device):
    weights = [torch.nn.Parameter(torch.ones(4, 6, device=device)) for _ in range(2)]
    stock, ours = (torch.optim.AdamW([weight], amsgrad=True) for weight in weights)
    with fused_updates(ours), Tally() as tally:
        for is_transposed in (False, True, False):
            gradient = torch.randn(6, 4, device=device).T
            for weight, optimizer in zip(weights, (stock, ours), strict=True):
                weight.grad = copy.deepcopy(gradient) if is_transposed else gradient.contiguous()
                optimizer.step()
        torch.testing.assert_close(ours.state_dict()["state"], stock.state_dict()["state"])
    assert fused_count(tally) == 2
    torch.testing.assert_close(*weights)


def test_an_update_that_fails_leaves_stocks_state_to_save():
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer, weight.grad = torch.optim.AdamW([weight]), torch.ones(3)
    with fused_updates(optimizer):
        optimizer.param_groups[0]["eps"] = None
        with pytest.raises(TypeError):
            optimizer.step()
        assert optimizer.state_dict()["param_groups"][0]["fused"] is None


def test_a_group_that_is_added_in_mid_run_is_fused_too():
    def train(context):
        torch.manual_seed(0)
        first, later = (torch.nn.Parameter(torch.ones(5)) for _ in range(2))
        with context(optimizer := torch.optim.AdamW([first], 0.1)):
            for step in range(3):
                if step == 1:
                    optimizer.add_param_group({"params": [later], "lr": 0.3})
                first.grad, later.grad = torch.randn(2, 5)
                optimizer.step()
        return first, later, optimizer.state_dict()["state"]

    with Tally() as tally:
        torch.testing.assert_close(train(fused_updates), train(nullcontext))
    assert fused_count(tally) == 5


def test_weights_that_it_would_never_fuse_are_reported(corpus):
    model = adam_model(corpus, encoder={"subsampling": "striding", "subsampling_factor": 4})
    model.encoder.pre_encode.to(memory_format=torch.channels_last)
    assert "not contiguous" in verdicts(fit(model, Accelerate(**ONLY_THE_OPTIMIZER), max_steps=1)[1])["optimizer"]
