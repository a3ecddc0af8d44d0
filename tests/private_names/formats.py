NAMES = [
    ("hydra._internal.config_loader_impl", "ConfigLoaderImpl._apply_overrides_to_config"),
    ("omegaconf._utils", "OmegaConfDumper.str_representer"),
    ("omegaconf._utils", "get_yaml_loader"),
    ("omegaconf.base", "parse"),
]
