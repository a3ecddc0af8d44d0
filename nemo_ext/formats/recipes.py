"""Loading a user's recipe or `.nemo` config, with Hydra's overrides. It needs no NeMo, so mistakes show at once."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_ext.errors import InputError
from nemo_ext.formats.archives import read_config
from nemo_ext.formats.config_files import read_yaml

# Keys of a dataset section whose audio is not in the files that a manifest names.
OWN_DATA_SOURCES = ("is_tarred", "tarred_audio_filepaths", "shar_path", "cuts_path", "input_cfg")

_NAME = "nemo_ext_user_recipe"


def load_recipe(path: str | Path, overrides: Sequence[str] = ()) -> DictConfig:
    """A recipe with a `model` section, from a whole recipe, a bare model config or a `.nemo` file."""
    path = Path(path)
    content = read_config(path) if path.suffix == ".nemo" else read_yaml(path)
    if not isinstance(content, dict) or not content.keys() & {"model", "preprocessor", "defaults"}:
        raise InputError(f"{path} has no `model` or `preprocessor` section; give a NeMo recipe or a .nemo file.")
    try:
        if "preprocessor" in content:
            # A bare config's interpolations start from its own root, so its keys stay there too.
            content = content | {"model": {key: value for key, value in content.items() if key != "defaults"}}
        ConfigStore.instance().store(_NAME, OmegaConf.create(content))
        with hydra.initialize_config_dir(str(path.parent.absolute()), version_base="1.1"):
            recipe = hydra.compose(_NAME, list(overrides))
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise InputError(f"{path}: {_brief(error)}") from None
    OmegaConf.set_struct(recipe, False)
    if not isinstance(recipe.get("model"), DictConfig):
        raise InputError(f"{path} has no `model` section; give a NeMo recipe or a .nemo file.")
    return recipe


def section(recipe: DictConfig, key: str, origin: str | Path) -> dict[str, Any] | None:
    """`recipe[key]` as a plain dict with its interpolations resolved, or None if it is absent."""
    try:
        node = OmegaConf.select(recipe, key, throw_on_missing=True)
        if node is not None and not isinstance(node, DictConfig):
            raise InputError(f"{origin}: {key} must be a mapping of options, not {node!r:.40}.")
        return node if node is None else OmegaConf.to_container(node, resolve=True, throw_on_missing=True)  # type: ignore[return-value]
    except OmegaConfBaseException as error:
        raise InputError(f"{origin}: {_brief(error)}; set it in the file or as an override.") from None


def _brief(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if not line.startswith((" ", "See http"))]
    return " ".join(lines[:2]).replace(_NAME, "the recipe")
