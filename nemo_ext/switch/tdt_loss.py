"""Giving a TDT model its own loss back after `change_vocabulary`, which builds one for a joint without durations."""

import functools
from typing import Any

from nemo.collections.asr.losses.rnnt import RNNTLoss
from nemo.collections.asr.models import EncDecRNNTModel
from nemo.collections.asr.parts.numba.rnnt_loss import RNNTLossNumba, TDTLossNumba
from omegaconf import OmegaConf

from nemo_ext.switch.outcomes import inform

_TDT_SETTINGS = ("sigma", "omega")


def restore_tdt_loss(model: Any) -> None:
    """Build the loss that saving and restoring would give. A loss that the script has configured is left alone."""
    joint: Any = getattr(model, "joint", None)
    if not getattr(joint, "num_extra_outputs", None) or not isinstance(model, EncDecRNNTModel):
        return
    candidates = {loss for loss in (model.loss, joint.loss) if _is_from_change_vocabulary(loss, model)}
    if len(candidates) != 1:  # NeMo builds one, so if there are two, the script has set one.
        return
    wrong: Any = candidates.pop()
    name, options = model.extract_rnnt_loss_cfg(model.cfg.loss)
    blank = joint.num_classes_with_blank - 1 - (joint.num_extra_outputs if name == "tdt" else 0)
    right = RNNTLoss(blank, model.cfg.get("rnnt_reduction", "mean_batch"), name, options).train(wrong.training)
    if model.loss is wrong:
        model.loss = right
    if joint.loss is wrong:
        joint.set_loss(right)
    inform("nemo_ext: the model has its TDT loss again, which change_vocabulary had replaced.")


def _is_from_change_vocabulary(loss: Any, model: Any) -> bool:
    if type(loss) is not RNNTLoss or loss._blank != model.joint.num_classes_with_blank - 1:
        return False
    children, kernel = list(model._modules), loss._loss
    # Only `change_vocabulary` builds the joint before the decoder.
    if loss.reduction != "mean_batch" or children.index("joint") > children.index("decoder"):
        return False
    # This runs in the step. For a key that a struct config lacks, `get` would leave a reference cycle through the
    # calling frames, and so keep the step's tensors until the next garbage collection.
    configured = functools.partial(OmegaConf.select, model.cfg, default=0)
    if type(kernel) is TDTLossNumba:  # Character models keep a TDT loss, but with a duration's output as its blank.
        is_as_configured = all(getattr(kernel, name) == configured(f"loss.tdt_kwargs.{name}") for name in _TDT_SETTINGS)
        return configured("loss.loss_name") == "tdt" and is_as_configured
    is_default = type(kernel) is RNNTLossNumba and not kernel.fastemit_lambda and kernel.clamp <= 0
    return is_default and configured("loss.loss_name") in ("tdt", "tdt_pytorch")
