"""Giving a TDT model its own loss back after `change_vocabulary`, which builds one for a joint without durations."""

from typing import Any

from nemo.collections.asr.losses.rnnt import RNNTLoss
from nemo.collections.asr.parts.numba.rnnt_loss import RNNTLossNumba, TDTLossNumba

from nemo_ext.switch.outcomes import inform


def restore_tdt_loss(model: Any) -> None:
    """Put in the loss that saving and restoring would. A loss with any setting of the script's own stays."""
    if not _has_the_loss_of_a_new_vocabulary(model):
        return
    joint, wrong = model.joint, model.loss
    name, options = model.extract_rnnt_loss_cfg(model.cfg.loss)
    blank = joint.num_classes_with_blank - 1 - (joint.num_extra_outputs if name == "tdt" else 0)
    model.loss = RNNTLoss(blank, model.cfg.get("rnnt_reduction", "mean_batch"), name, options).train(wrong.training)
    if joint.loss is wrong:
        joint.set_loss(model.loss)
    inform("nemo_ext: the model has its TDT loss again, which change_vocabulary had replaced.")


def _has_the_loss_of_a_new_vocabulary(model: Any) -> bool:
    loss: Any = getattr(model, "loss", None)
    if type(loss) is not RNNTLoss or not getattr(getattr(model, "joint", None), "num_extra_outputs", 0):
        return False
    if loss._blank != model.joint.num_classes_with_blank - 1 or loss.reduction != "mean_batch":
        return False
    parts, section, kernel = list(model._modules), model.cfg.get("loss") or {}, loss._loss
    if parts.index("joint") > parts.index("decoder"):  # Only `change_vocabulary` builds the joint first.
        return False
    if type(kernel) is TDTLossNumba:  # Character models keep the kind, and take a duration's output for blank.
        configured = section.get("tdt_kwargs") or {}
        is_as_configured = all(getattr(kernel, name) == configured.get(name, 0) for name in ("sigma", "omega"))
        return section.get("loss_name") == "tdt" and is_as_configured
    is_default = type(kernel) is RNNTLossNumba and not kernel.fastemit_lambda and kernel.clamp <= 0
    return is_default and section.get("loss_name") in ("tdt", "tdt_pytorch")
