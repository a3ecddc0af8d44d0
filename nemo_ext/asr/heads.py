"""Whether a model reads its encoder's padded frames, which stock leaves meaningless and the packed encoder zero."""

from nemo.collections.asr.models import EncDecCTCModel, EncDecMultiTaskModel, EncDecRNNTModel
from nemo.collections.asr.modules import ConvASRDecoder
from torch.nn import Module

# Parts with weights that come before the encoder, take one frame at a time, or are given a mask.
_HARMLESS_PARTS = {
    *("preprocessor", "spec_augmentation", "encoder", "decoder", "joint", "ctc_decoder", "prompt_kernel"),
    *("encoder_decoder_proj", "transf_encoder", "transf_decoder", "log_softmax", "timestamps_asr_model"),
}


def why_padding_matters(model: Module) -> str | None:
    name = type(model).__name__
    if not isinstance(model, EncDecCTCModel | EncDecRNNTModel | EncDecMultiTaskModel):
        return f"the head of {name} may read padded frames"
    if not type(model).forward.__module__.startswith("nemo.collections.asr."):
        return f"{name} has a forward of its own, which may read padded frames"
    ctc_head = model.decoder if isinstance(model, EncDecCTCModel) else getattr(model, "ctc_decoder", None)
    if ctc_head is not None and type(ctc_head) is not ConvASRDecoder:
        return f"its {type(ctc_head).__name__} may read padded frames"
    for attribute, part in model.named_children():
        if attribute not in _HARMLESS_PARTS and next(part.parameters(), None) is not None:
            return f"model.{attribute} may read padded frames"
    return None
