"""What this package takes from NeMo's TTS collection. Import it from here, so that an older NeMo gets one error."""

import inspect

import nemo
from nemo.utils import logging
from packaging.version import Version

from nemo_ext.errors import InputError

if Version(nemo.__version__).major < 3:
    raise InputError(
        f"TTS needs NeMo 3.0, the first with EasyMagpieTTS, and this is NeMo {nemo.__version__}. "
        "Run `pip install 'nemo_toolkit[tts]>=3.0'`."
    )

from nemo.collections.tts.data.text_to_speech_dataset_lhotse import MagpieTTSLhotseDataset, check_speaker_format
from nemo.collections.tts.models import AudioCodecModel, EasyMagpieTTSModel, EasyMagpieTTSModelOnlinePO, MagpieTTSModel
from nemo.collections.tts.models.easy_magpietts_inference import EasyMagpieTTSInferenceModel, StreamingState
from nemo.collections.tts.modules import magpietts_modules, transformer_2501
from nemo.collections.tts.modules.magpietts_modules import LocalTransformerType
from nemo.collections.tts.parts.utils.tts_dataset_utils import normalize_volume

__all__ = [
    "AudioCodecModel",
    "EasyMagpieTTSInferenceModel",
    "EasyMagpieTTSModel",
    "EasyMagpieTTSModelOnlinePO",
    "LocalTransformerType",
    "MagpieTTSLhotseDataset",
    "MagpieTTSModel",
    "StreamingState",
    "check_speaker_format",
    "has_multi_turn",
    "magpietts_modules",
    "normalize_volume",
    "transformer_2501",
    "use_float32_decoder",
    "warn_of_nemos_reader",
]


def has_multi_turn(kind: type[EasyMagpieTTSModel]) -> bool:
    """Whether an EasyMagpieTTS class conditions on user speech by itself, as the one on NeMo's main branch does."""
    return "agent_mask" in inspect.signature(kind.process_batch).parameters


def use_float32_decoder(model: EasyMagpieTTSModel) -> None:
    """Stock builds the decoder in the dtype that its Hugging Face config names. In bfloat16 small updates are lost."""
    for part in (model.decoder, model.lm_text_head):
        if part is not None:
            part.float()


def warn_of_nemos_reader(model: object) -> None:
    """Warn if a NeMo with its own multi-turn dataset is about to read cuts that may have been made for ours."""
    if isinstance(model, EasyMagpieTTSModel) and has_multi_turn(type(model)) and model.cfg.get("use_multiturn_dataset"):
        logging.warning(
            f"{type(model).__name__} reads conversations with NeMo's own dataset, which takes a cut without `task` "
            "for plain TTS and silences its user. Cuts made for nemo_ext have no `task`: train on those with "
            "nemo.collections.ext.OffloadedEasyMagpieTTSModel."
        )
