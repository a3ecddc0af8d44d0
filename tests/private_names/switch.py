"""Private names that the switch uses."""

NAMES = [
    ("functools", "_lru_cache_wrapper"),
    ("nemo.collections.asr.modules", "RNNTJoint._fused_batch_size"),
    ("omegaconf", "DictConfig._get_root"),
    ("sys", "_getframe"),
    ("torch._C", "_are_functorch_transforms_active"),
    ("torch._subclasses", "FakeTensor"),
    ("torch.autograd.forward_ad", "_current_level"),
    ("torch.nn", "Module._backward_hooks"),
    ("torch.nn", "Module._backward_pre_hooks"),
    ("torch.nn", "Module._compiled_call_impl"),
    ("torch.nn", "Module._forward_hooks"),
    ("torch.nn", "Module._forward_pre_hooks"),
    ("torch.nn", "Module._is_replica"),
    ("torch.nn", "Module._non_persistent_buffers_set"),
    ("torch.nn.modules.module", "_global_backward_hooks"),
    ("torch.nn.modules.module", "_global_backward_pre_hooks"),
    ("torch.nn.modules.module", "_global_forward_hooks"),
    ("torch.nn.modules.module", "_global_forward_pre_hooks"),
    ("wrapt", "FunctionWrapper._self_wrapper"),
]
