"""Loading a user's recipe or `.nemo` config, with Hydra's overrides. It needs no NeMo, so mistakes show at once."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, cast
from unittest import mock

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import DictConfig, ListConfig, OmegaConf, grammar_parser
from omegaconf.errors import InterpolationToMissingValueError, MissingMandatoryValue, OmegaConfBaseException

from nemo_ext.errors import InputError
from nemo_ext.formats.archives import is_archive, read_config
from nemo_ext.formats.config_files import MAX_BYTES, MAX_INTERPOLATIONS, MAX_VALUES, parse_yaml, read_yaml, to_yaml
from nemo_ext.formats.files import from_home

_NAME = "nemo_ext_user_recipe"
_MAX_COMPOSED_VALUES = 50_000  # Hydra copies a config many times over
_OVERRIDE = re.compile(r"([+~]*)([^.=@]*)")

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
    try:
        if is_bare and "defaults" in content and not archived:
            content = cast("dict[str, Any]", OmegaConf.to_container(_compose(content, path, [], files_read)))
        if is_bare:
            recipe = _overridden(_under_model(content), [_aimed_at_model(each) for each in overrides])
        elif not archived and _needs_hydra(content, path, overrides):
            recipe = _compose(content, path, overrides, files_read)
        else:
            recipe = _overridden(content, overrides)
        has_model = isinstance(recipe.get("model"), DictConfig)
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{path}: a defaults list or an override leads back to itself; remove that.") from None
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
    resolution = _Resolution(f"{origin}: {key}", allow_unset, respell=key.partition(".")[0] == "model")
    try:
        with mock.patch("omegaconf.base.parse", resolution.parse):
            node = OmegaConf.select(recipe, key, throw_on_missing=True)
            if node is not None and not isinstance(node, DictConfig):
                raise InputError(f"{origin}: {key} must be a mapping of options, not {node!r:.40}.")
            return resolution.plain(node, without)
    except _TooMuchWork:
        raise InputError(f"{resolution.place} expands without end, or nearly; simplify its interpolations.") from None
    except RecursionError:
        raise InputError(f"{resolution.place} contains itself through an interpolation; remove that.") from None
    except OmegaConfBaseException as error:
        raise InputError(f"{origin}: {_brief(error)}; set it in the file or as an override.") from None


class _TooMuchWork(BaseException):
    """Not an `Exception`, which OmegaConf would wrap at every level."""


class _Resolution:
    """Resolves a section within a budget. OmegaConf caches nothing, so a few nested `${...}` can take it hours."""

    def __init__(self, place: str, allow_unset: bool, respell: bool) -> None:
        self.place, self._allow_unset, self._respell = place, allow_unset, respell
        self._values = self._interpolations = 0

    def parse(self, text: str) -> Any:
        self._interpolations += text.count("${") + len(text) // 100
        if self._interpolations > MAX_INTERPOLATIONS:
            raise _TooMuchWork
        return grammar_parser.parse(text)

    def plain(self, node: Any, without: Sequence[str] = ()) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise _TooMuchWork
        if isinstance(node, ListConfig):
            return [self._child(node, index) for index in range(len(node))]
        if not isinstance(node, DictConfig):
            return node
        options = {key: self._child(node, key) for key in node if key not in without}
        if self._respell and "cls" in options and "_target_" not in options:
            options["_target_"] = options.pop("cls")
        if self._respell and isinstance(options.get("params"), dict):
            options.update(options.pop("params"))
        return options

    def _child(self, node: Any, key: Any) -> Any:
        try:
            child = node[key]
        except (MissingMandatoryValue, InterpolationToMissingValueError):
            if not self._allow_unset:
                raise
            return "???"
        return self.plain(child)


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


def _overridden(content: Any, overrides: Sequence[str]) -> DictConfig:
    setup_globals()  # Hydra's resolvers, such as `now`
    recipe: DictConfig = OmegaConf.create(content)
    if overrides:
        OmegaConf.set_struct(recipe, True)
        ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides(list(overrides)), recipe)
        OmegaConf.set_struct(recipe, False)
    return recipe


def _compose(content: dict[str, Any], path: Path, overrides: Sequence[str], files_read: list[Path]) -> DictConfig:
    def load_checked(stream: IO[str]) -> Any:
        files_read.append(Path(stream.name))
        with files_read[-1].open("rb") as raw:
            return OmegaConf.create(parse_yaml(raw.read(MAX_BYTES + 1), stream.name, most_values=_MAX_COMPOSED_VALUES))

    checked = parse_yaml(to_yaml(content).encode(), str(path), most_values=_MAX_COMPOSED_VALUES)
    ConfigStore.instance().store(_NAME, OmegaConf.create(checked))
    with (
        hydra.initialize_config_dir(str(path.parent.absolute()), version_base="1.1"),
        mock.patch.object(OmegaConf, "load", load_checked),
    ):
        composed: Any = OmegaConf.to_container(hydra.compose(_NAME, list(overrides), return_hydra_config=True))
    settings = composed.pop("hydra")
    if "${hydra:" in (text := to_yaml(composed)):
        # That resolver reads the settings of a running Hydra app, so they are put where a plain key finds them.
        composed = parse_yaml(text.replace("${hydra:", "${hydra.").encode(), str(path)) | {"hydra": settings}
    return OmegaConf.create(composed)


def _brief(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if not line.startswith((" ", "See http"))]
    return " ".join(lines[:2]).replace(_NAME, "the recipe")
