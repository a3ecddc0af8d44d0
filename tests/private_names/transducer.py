NAMES = [
    ("nemo.collections.asr.losses.rnnt", "RNNTLoss._blank"),
    ("nemo.collections.asr.losses.rnnt", "RNNTLoss._loss"),
    ("nemo.collections.asr.modules.rnnt", "RNNTJoint._fuse_loss_wer"),
    ("nemo.collections.asr.modules.rnnt", "RNNTJoint._loss"),
    ("nemo.collections.asr.modules.rnnt", "RNNTJoint._wer"),
    ("torch.nn", "Module._forward_hooks"),
    ("torch.nn", "Module._forward_pre_hooks"),
    ("torch.nn", "Module._modules"),
]
