"""The classes that YAML may name as `nemo.collections.ext.<Name>`.

Any `.nemo` file can build any of them, so a constructor here must not import, evaluate, unpickle or write
anything that one of our arguments names.
"""

from importlib import import_module
from types import ModuleType

from nemo_ext.replacements import REPLACEMENTS

CLASSES = {
    **{replacement.name: replacement.home for replacement in REPLACEMENTS},
    "Accelerate": "nemo_ext.switch.callbacks",
    "ExactEvaluation": "nemo_ext.training.evaluation.callback",
    "FastFrontEnd": "nemo_ext.switch.callbacks",
    "FusedNormalizer": "nemo_ext.asr.normalizer",
    "LengthBucketing": "nemo_ext.training.bucketing.callback",
    "OffloadAuxiliaryModels": "nemo_ext.tts.offload.callback",
    "OffloadedEasyMagpieTTSModel": "nemo_ext.tts.model",
    "Prefetch": "nemo_ext.training.prefetch.callback",
    "SpecAugmentSchedule": "nemo_ext.training.spec_augment_schedule",
}


def populate(module: ModuleType) -> None:
    """Give `module` the classes above and no other public attribute, each imported on first use."""

    def load(name: str) -> type:
        if name not in CLASSES:
            raise AttributeError(f"{module.__name__} has no {name!r}; it has {', '.join(CLASSES)}")
        return getattr(import_module(CLASSES[name]), name)

    vars(module).update(__getattr__=load, __dir__=lambda: list(CLASSES), __all__=list(CLASSES))
