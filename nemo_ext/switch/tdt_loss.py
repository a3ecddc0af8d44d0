"""Giving a TDT model its own loss back after `change_vocabulary`, which builds one for a joint without durations."""

from typing import Any

from nemo.collections.asr.losses.rnnt import RNNTLoss
from nemo.collections.asr.models import EncDecRNNTModel
from nemo.collections.asr.parts.numba.rnnt_loss import RNNTLossNumba, TDTLossNumba

from nemo_ext.switch.outcomes import inform


def restore_tdt_loss(model: Any) -> None:
    """Put in the loss that saving and restoring would. A loss with any setting of the script's own stays."""
    joint: Any = getattr(model, "joint", None)
    if not getattr(joint, "num_extra_outputs", None) or not isinstance(model, EncDecRNNTModel):
        return
    suspects = {loss for loss in (model.loss, joint.loss) if _is_as_a_new_vocabulary_leaves_it(loss, model)}
    if len(suspects) != 1:  # NeMo builds one, so a second is the script's.
        return
    wrong: Any = suspects.pop()
    name, options = model.extract_rnnt_loss_cfg(model.cfg.loss)
    blank = joint.num_classes_with_blank - 1 - (joint.num_extra_outputs if name == "tdt" else 0)
    right = RNNTLoss(blank, model.cfg.get("rnnt_reduction", "mean_batch"), name, options).train(wrong.training)
    if model.loss is wrong:
        model.loss = right
    if joint.loss is wrong:
        joint.set_loss(right)
    inform("nemo_ext: the model has its TDT loss again, which change_vocabulary had replaced.")


def _is_as_a_new_vocabulary_leaves_it(loss: Any, model: Any) -> bool:
    if type(loss) is not RNNTLoss or loss._blank != model.joint.num_classes_with_blank - 1:
        return False
    parts, section, kernel = list(model._modules), model.cfg.get("loss") or {}, loss._loss
    # Only `change_vocabulary` builds the joint before the decoder.
    if loss.reduction != "mean_batch" or parts.index("joint") > parts.index("decoder"):
        return False
    if type(kernel) is TDTLossNumba:  # Character models keep the kind, and take a duration's output for blank.
        configured = section.get("tdt_kwargs") or {}
        is_as_configured = all(getattr(kernel, name) == configured.get(name, 0) for name in ("sigma", "omega"))
        return section.get("loss_name") == "tdt" and is_as_configured
    is_default = type(kernel) is RNNTLossNumba and not kernel.fastemit_lambda and kernel.clamp <= 0
    return is_default and section.get("loss_name") in ("tdt", "tdt_pytorch")
