"""Which stock `_target_` each of our ASR modules replaces."""

from nemo_ext.collection import PREFIX

FUSED_PREPROCESSOR, FAST_SPEC_AUGMENT = PREFIX + "FusedMelPreprocessor", PREFIX + "FastSpecAugment"

STOCK_TARGETS = {
    FUSED_PREPROCESSOR: "nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor",
    FAST_SPEC_AUGMENT: "nemo.collections.asr.modules.SpectrogramAugmentation",
}
_FAST_TARGETS = {
    spelling: ours
    for ours, stock in STOCK_TARGETS.items()
    for spelling in (stock, stock.replace(".modules.", ".modules.audio_preprocessing."))
}


def fast_target(target: str) -> str:
    """Our replacement for `target`, or `target` if there is none."""
    return _FAST_TARGETS.get(target, target)
