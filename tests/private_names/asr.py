NAMES = [
    ("nemo.collections.asr.modules.audio_preprocessing", "AudioToMelSpectrogramPreprocessor._sample_rate"),
    ("nemo.collections.asr.parts.preprocessing.features", "FilterbankFeatures._nb_max_fft_bin"),
    ("nemo.collections.asr.parts.preprocessing.features", "FilterbankFeatures._rng"),
    ("nemo.collections.asr.parts.submodules.spectr_augment", "SpecAugment._rng"),
    ("lightning.pytorch", "LightningModule._trainer"),
    ("nemo.core.classes.common", "Serialization._cfg"),
    ("torch.nn", "Module._apply"),
    ("torch.utils._python_dispatch", "TorchDispatchMode"),
    ("torch.utils._pytree", "tree_leaves"),
]
