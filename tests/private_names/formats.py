NAMES = [
    ("hydra._internal.config_loader_impl", "ConfigLoaderImpl._apply_overrides_to_config"),
    ("hydra._internal.core_plugins.file_config_source", "FileConfigSource._normalize_file_name"),
    ("hydra._internal.core_plugins.file_config_source", "FileConfigSource._get_header_dict"),
    ("hydra._internal.utils", "create_config_search_path"),
    ("omegaconf._utils", "OmegaConfDumper.str_representer"),
    ("omegaconf._utils", "get_yaml_loader"),
]
