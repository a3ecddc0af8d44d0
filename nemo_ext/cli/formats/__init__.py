"""The files that users give us: manifests, configs, recipes and `.nemo` archives."""
