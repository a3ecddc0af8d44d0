"""Private names that the switch uses."""

NAMES = [
    ("omegaconf", "DictConfig._get_root"),
    ("torch.nn", "Module._backward_hooks"),
    ("torch.nn", "Module._forward_hooks"),
    ("torch.nn", "Module._forward_pre_hooks"),
]
