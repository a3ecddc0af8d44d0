"""Loading a user's recipe or `.nemo` config, with Hydra's overrides. It needs no NeMo, so mistakes show at once."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, MissingMandatoryValue, OmegaConfBaseException

from nemo_ext.errors import InputError
from nemo_ext.formats import composition
from nemo_ext.formats.archives import is_archive, read_config
from nemo_ext.formats.budget import within_budget
from nemo_ext.formats.config_files import MAX_INTERPOLATIONS, MAX_VALUES, count_values, read_yaml
from nemo_ext.formats.files import from_home

_OVERRIDE = re.compile(r"([+~]*)([^.=@]*)")
_UNSET = (MissingMandatoryValue, InterpolationToMissingValueError)
_MANY_VALUES = 2_000
_SECONDS_A_VALUE, _SECONDS_AN_INTERPOLATION = 5e-5, 1e-3  # about three times what OmegaConf takes to read one
_USES_OF_A_VALUE = 6  # interpolations may put a vocabulary into each dataset, the decoder and the joint

# NeMo registers the same two when it is imported.
OmegaConf.register_new_resolver("multiply", lambda x, y: x * y, replace=True)
OmegaConf.register_new_resolver("sum", lambda x, y: x + y, replace=True)


def load_recipe(path: str | Path, overrides: Sequence[str] = (), *, files_read: list[Path] | None = None) -> DictConfig:
    """A recipe with a `model` section, from a whole recipe, a bare model config or a `.nemo` file.

    `files_read` gains the file, and those that its `defaults` list brings in.
    """
    path, files_read = from_home(path), [] if files_read is None else files_read
    files_read.append(path)
    content = read_config(path) if (archived := is_archive(path)) else read_yaml(path)
    if not isinstance(content, dict) or not (archived or content.keys() & {"model", "preprocessor", "defaults"}):
        raise InputError(f"{path} has no `model` or `preprocessor` section; give a NeMo recipe or a .nemo file.")
    is_bare = "preprocessor" in content or (archived and "model" not in content)
    setup_globals()  # Hydra's resolvers, such as `now`
    try:
        if is_bare:
            if "defaults" in content and not archived:
                content = composition.compose(content, path, [], files_read)
            content, overrides = _under_model(content), [_aimed_at_model(each) for each in overrides]
        elif not archived and _needs_hydra(content, path, overrides):
            content, overrides = composition.compose(content, path, overrides, files_read), []
        if count_values(content) > _MANY_VALUES:  # building them takes seconds, which a refusal need not wait for
            named = set(re.findall(r"[\w-]+", " ".join(re.findall(r"\$\{[^}]*", repr(content)))))
            _built_within_budget(_abridged(content, named), [], path, is_bare)
        recipe = _built_within_budget(content, overrides, path, is_bare)
        has_model = isinstance(recipe.get("model"), DictConfig)
    except InputError:
        raise
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise InputError(f"{path}: {_brief(error)}") from None
    if not has_model:
        raise InputError(f"{path} has no `model` section; give a NeMo recipe or a .nemo file.")
    return recipe


def section(
    recipe: DictConfig, key: str, origin: str | Path, *, allow_unset: bool = False, without: Sequence[str] = ()
) -> dict[str, Any] | None:
    """`recipe[key]` as a plain dict with its interpolations resolved, or None if it is absent.

    A model's old `cls` and `params` come back in today's spelling. With `allow_unset`, a `???` stays as it is.
    The keys in `without` are left out unread.
    """
    try:
        node = OmegaConf.select(recipe, key, throw_on_missing=True)
        if node is not None and not isinstance(node, DictConfig):
            raise InputError(f"{origin}: {key} must be a mapping of options, not {node!r:.40}.")
        respell = key.partition(".")[0] == "model"
        return _plain(node, tolerated=_UNSET if allow_unset else (), respell=respell, without=without)
    except OmegaConfBaseException as error:
        raise InputError(f"{origin}: {_brief(error)}; set it in the file or as an override.") from None


def _built_within_budget(content: dict[str, Any], overrides: Sequence[str], path: Path, is_bare: bool) -> DictConfig:
    """OmegaConf caches nothing, so a few nested `${...}` can take it hours. One reading on a budget bounds the rest."""
    recipe = OmegaConf.create(content)

    def override_and_resolve() -> None:
        _override(recipe, overrides)
        _plain(recipe.get("model") if is_bare else recipe, tolerated=(OmegaConfBaseException,))

    refusal = f"{path} contains itself through an interpolation, or expands without end, or nearly; simplify that."
    values = min(count_values(content) * _USES_OF_A_VALUE, MAX_VALUES)
    interpolations = min(repr(content).count("${"), MAX_INTERPOLATIONS)
    seconds = values * _SECONDS_A_VALUE + interpolations * _SECONDS_AN_INTERPOLATION
    within_budget(override_and_resolve, refusal, more_seconds=seconds)
    return recipe


def _abridged(node: Any, named: set[str]) -> Any:
    """Only the interpolations, and the keys that they name. A list becomes a mapping, so that it keeps its indices."""
    if not isinstance(node, dict | list):
        return node
    items = node.items() if isinstance(node, dict) else enumerate(node)
    return {str(key): _abridged(item, named) for key, item in items if str(key) in named or "${" in repr(item)}


def _plain(
    node: Any, tolerated: tuple[type[Exception], ...], respell: bool = False, without: Sequence[str] = ()
) -> Any:
    """As `OmegaConf.to_container` resolves it, but a value that raises one of `tolerated` becomes `???`."""

    def child(key: Any) -> Any:
        try:
            return _plain(node[key], tolerated, respell)
        except tolerated as error:
            if str(error).startswith("MemoryError"):  # OmegaConf wraps it
                raise MemoryError from None
            return "???"

    if not isinstance(node, DictConfig):
        return [child(index) for index in range(len(node))] if isinstance(node, ListConfig) else node
    options = {key: child(key) for key in node if key not in without}
    if respell and "cls" in options and "_target_" not in options:
        options["_target_"] = options.pop("cls")
    if respell and isinstance(options.get("params"), dict):
        options.update(options.pop("params"))
    return options


def _under_model(config: Any) -> dict[str, Any]:
    """A bare config's interpolations start from its own root, so the root points to each of its keys."""
    pointers = {key: f"${{model.{key}}}" for key in config if re.fullmatch(r"\w+", str(key)) and key != "trainer"}
    return pointers | {"model": config}


def _aimed_at_model(override: str) -> str:
    """For a bare config, `preprocessor.features=64` means `model.preprocessor.features=64`."""
    found = _OVERRIDE.match(override)
    assert found is not None
    return override if found[2] in ("model", "trainer") else f"{found[1]}model.{override[found.end(1) :]}"


def _needs_hydra(content: dict[str, Any], path: Path, overrides: Sequence[str]) -> bool:
    """Whether the recipe draws on other files, or on Hydra's own settings."""
    roots = {found[2] for found in map(_OVERRIDE.match, overrides) if found and found[2] not in ("", *content)}
    names_a_group = any(root.startswith("hydra") or (path.parent / root).is_dir() for root in roots)
    return "defaults" in content or "hydra" in content or names_a_group or "${hydra:" in repr([content, overrides])


def _override(recipe: DictConfig, overrides: Sequence[str]) -> None:
    """As `compose` would, without its many copies of a vocabulary."""
    if overrides:
        OmegaConf.set_struct(recipe, True)
        ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides(list(overrides)), recipe)
        OmegaConf.set_struct(recipe, False)


def _brief(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if not line.startswith((" ", "See http"))]
    return " ".join(lines[:2]).replace(composition.NAME, "the recipe")
