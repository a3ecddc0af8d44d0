"""Faster, lighter NeMo speech training. Names load on first use: importing this loads neither torch nor NeMo."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

import _nemo_ext_finder
from nemo_ext.collection import CLASSES
from nemo_ext.moved import MovedModuleFinder

if TYPE_CHECKING:
    from nemo_ext.asr.encoder import PackedConformerEncoder as PackedConformerEncoder
    from nemo_ext.asr.normalizer import FusedNormalizer as FusedNormalizer
    from nemo_ext.asr.preprocessor import FusedMelPreprocessor as FusedMelPreprocessor
    from nemo_ext.asr.spec_augment import FastSpecAugment as FastSpecAugment
    from nemo_ext.asr.transducer_joint import FusedTransducerJoint as FusedTransducerJoint
    from nemo_ext.ops.normalize import normalize_batch as normalize_batch
    from nemo_ext.switch.accelerate import accelerate as accelerate
    from nemo_ext.switch.callbacks import Accelerate as Accelerate
    from nemo_ext.switch.callbacks import FastFrontEnd as FastFrontEnd
    from nemo_ext.training.bucketing.callback import LengthBucketing as LengthBucketing
    from nemo_ext.training.evaluation.callback import ExactEvaluation as ExactEvaluation
    from nemo_ext.training.prefetch.callback import Prefetch as Prefetch
    from nemo_ext.training.prefetch.prefetcher import Prefetcher as Prefetcher
    from nemo_ext.training.spec_augment_schedule import SpecAugmentSchedule as SpecAugmentSchedule
    from nemo_ext.tts.model import OffloadedEasyMagpieTTSModel as OffloadedEasyMagpieTTSModel
    from nemo_ext.tts.offload.callback import OffloadAuxiliaryModels as OffloadAuxiliaryModels

__version__ = "0.1.0"

# Python runs our .pth file at start-up, but not after `pip install --target`.
_nemo_ext_finder.install()
sys.meta_path.append(MovedModuleFinder)

_MODULE_OF = {
    **CLASSES,
    "Prefetcher": "nemo_ext.training.prefetch.prefetcher",
    "accelerate": "nemo_ext.switch.accelerate",
    "normalize_batch": "nemo_ext.ops.normalize",
}

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any name.
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'nemo_ext' has no attribute {name!r}")
        return getattr(import_module(_MODULE_OF[name]), name)

    def __dir__() -> list[str]:
        return __all__
