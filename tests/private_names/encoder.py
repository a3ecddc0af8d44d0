_SUBMODULES = "nemo.collections.asr.parts.submodules"

NAMES = [
    ("nemo.collections.asr.modules", "ConformerEncoder._feat_in"),
    ("nemo.collections.asr.modules", "ConformerEncoder._prepare_for_export"),
    ("nemo.core.classes.mixins", "AccessMixin._registry"),
    (f"{_SUBMODULES}.causal_convs", "CausalConv1D._left_padding"),
    (f"{_SUBMODULES}.causal_convs", "CausalConv1D._right_padding"),
    (f"{_SUBMODULES}.subsampling", "ConvSubsampling._sampling_num"),
    (f"{_SUBMODULES}.subsampling", "ConvSubsampling._subsampling"),
    ("torch", "_foreach_copy_"),
    ("torch._subclasses", "FakeTensorMode"),
    ("torch.distributed", "ProcessGroup._get_backend_name"),
    ("torch.library", "_scoped_library"),
    ("torch.nn", "Module._backward_hooks"),
    ("torch.nn", "Module._backward_pre_hooks"),
    ("torch.nn", "Module._forward_hooks"),
    ("torch.nn", "Module._forward_pre_hooks"),
    ("torch.nn", "Module._modules"),
]
