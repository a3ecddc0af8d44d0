"""Loading a user's recipe or `.nemo` config, with Hydra's overrides. It needs no NeMo, so mistakes show at once."""

import itertools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType, Quote, QuotedString
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, MissingMandatoryValue, OmegaConfBaseException

from nemo_ext.cli.formats import composition
from nemo_ext.cli.formats.archives import is_archive, read_config
from nemo_ext.cli.formats.budget import within_budget
from nemo_ext.config_files import LIMITS, count_values, read_yaml
from nemo_ext.errors import InputError
from nemo_ext.files import from_home

_OVERRIDE = re.compile(r"([+~]*)([^.=@]*)")
_UNSET = (MissingMandatoryValue, InterpolationToMissingValueError)
_FEW_ITEMS, _FEW_KEYS = 10, 200
_SECONDS_A_VALUE = 5e-5  # about three times what OmegaConf takes to read one
_USES_OF_A_VALUE = 6  # interpolations may put a vocabulary into each dataset, the decoder and the joint

# NeMo registers the same two when it is imported.
OmegaConf.register_new_resolver("multiply", lambda x, y: x * y, replace=True)
OmegaConf.register_new_resolver("sum", lambda x, y: x + y, replace=True)


def load_recipe(path: str | Path, overrides: Sequence[str] = (), *, files_read: list[Path] | None = None) -> DictConfig:
    """A recipe with a `model` section, from a whole recipe, a bare model config or a `.nemo` file.

    The file, and those that its `defaults` list brings in, are appended to `files_read`.
    """
    path, files_read = from_home(path), [] if files_read is None else files_read
    files_read.append(path)
    content = read_config(path) if (archived := is_archive(path)) else read_yaml(path)
    if not isinstance(content, dict) or not (archived or content.keys() & {"model", "preprocessor", "defaults"}):
        raise InputError(f"{path} has no `model` or `preprocessor` section; give a NeMo recipe or a .nemo file.")
    setup_globals()  # Hydra's resolvers, such as `now`
    try:
        # A trial on a shortened copy refuses a runaway recipe early: building a large vocabulary takes seconds.
        # Its other errors may be due to the shortening, and real ones come again below.
        with suppress(HydraException, OmegaConfBaseException):
            _build(content, path, archived, overrides, _abridged, [])
        recipe = _build(content, path, archived, overrides, lambda whole: whole, files_read)
        if isinstance(recipe.get("model"), DictConfig):
            return recipe
    except InputError:
        raise
    except (HydraException, OmegaConfBaseException, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: {_brief(error)}") from None
    raise InputError(f"{path} has no `model` section; give a NeMo recipe or a .nemo file.")


def section(
    recipe: DictConfig, key: str, origin: str | Path, *, allow_unset: bool = False, without: Sequence[str] = ()
) -> dict[str, Any] | None:
    """`recipe[key]` as a plain dict with its interpolations resolved, or None if it is absent.

    A model's old `cls` and `params` are rewritten in today's form. With `allow_unset`, a `???` stays as it is.
    The keys in `without` are left out unread.
    """
    try:
        node = OmegaConf.select(recipe, key, throw_on_missing=True)
        if node is not None and not isinstance(node, DictConfig):
            raise InputError(f"{origin}: {key} must be a mapping of options, not {node!r:.40}.")
        modernize = key.partition(".")[0] == "model"
        return _plain(node, tolerated=_UNSET if allow_unset else (), modernize=modernize, without=without)
    except OmegaConfBaseException as error:
        raise InputError(f"{origin}: {_brief(error)}; set it in the file or as an override.") from None


def as_override(value: Any) -> str | None:
    """`value`, with `${...}` unresolved, as the right side of an override. None if Hydra's grammar cannot say it."""
    text = Override(OverrideType.CHANGE, "key", None, _quoted(value)).get_value_element_as_str()
    try:
        read_back = OverridesParser.create().parse_override(f"key={text}").value()
    except HydraException:
        return None
    return text if repr(read_back) == repr(value) else None  # `==` would take 1 for True, and refuse NaN


def _build(
    content: Any, path: Path, archived: bool, overrides: Sequence[str], shorten: Callable[[Any], Any], files: list[Path]
) -> DictConfig:
    """Build the recipe and apply `overrides`. `shorten` is applied to the content of each file first."""
    is_bare = "preprocessor" in content or (archived and "model" not in content)
    pending = list(map(_with_model_prefix, overrides) if is_bare else overrides)
    if archived or not _needs_hydra(content, path, [] if is_bare else overrides):
        content = shorten(content)
    elif is_bare:
        content = composition.compose(content, path, [], shorten, files)
    else:
        content, pending = composition.compose(content, path, overrides, shorten, files), []
    recipe = OmegaConf.create(_under_model(content) if is_bare else content, flags={"struct": True})

    def override_and_resolve() -> None:
        """OmegaConf caches nothing, so nested `${...}` can take hours. If this read is quick, so are later ones."""
        ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides(pending), recipe)
        OmegaConf.set_struct(recipe, False)
        _plain(recipe.get("model") if is_bare else recipe, tolerated=(OmegaConfBaseException,))

    refusal = f"{path} contains itself through an interpolation, or expands without end, or nearly; simplify that."
    values = min(count_values(content) * _USES_OF_A_VALUE, LIMITS["values"])
    within_budget(override_and_resolve, refusal, more_seconds=values * _SECONDS_A_VALUE)
    return recipe


def _abridged(node: Any) -> Any:
    """Keep the interpolations and the first few other members. A long list becomes a mapping, to keep its indices."""
    if isinstance(node, list) and len(node) <= _FEW_ITEMS:
        return list(map(_abridged, node))
    if not isinstance(node, dict | list):
        return node
    most, members = (_FEW_KEYS, node.items()) if isinstance(node, dict) else (_FEW_ITEMS, enumerate(node))
    plain = itertools.count()
    kept = (member for member in members if "${" in repr(member) or next(plain) < most)
    return {str(key): item if key == "defaults" else _abridged(item) for key, item in kept}


def _plain(
    node: Any, tolerated: tuple[type[Exception], ...], modernize: bool = False, without: Sequence[str] = ()
) -> Any:
    """As `OmegaConf.to_container` resolves it, but a value that raises one of `tolerated` becomes `???`."""

    def child(key: Any) -> Any:
        try:
            return _plain(node[key], tolerated, modernize)
        except tolerated as error:
            if str(error).startswith("MemoryError"):  # OmegaConf wraps it
                raise MemoryError from None
            return "???"

    if not isinstance(node, DictConfig):
        return [child(index) for index in range(len(node))] if isinstance(node, ListConfig) else node
    options = {key: child(key) for key in node if key not in without}
    if modernize and "cls" in options and "_target_" not in options:
        options["_target_"] = options.pop("cls")
    if modernize and isinstance(options.get("params"), dict):
        options.update(options.pop("params"))
    return options


def _under_model(config: Any) -> dict[str, Any]:
    """Nest a bare config under `model`. Its interpolations start at the root, so each key gets an alias there."""
    aliases = {key: f"${{model.{key}}}" for key in config if re.fullmatch(r"\w+", str(key)) and key != "trainer"}
    return aliases | {"model": config}


def _with_model_prefix(override: str) -> str:
    """For a bare config, `preprocessor.features=64` means `model.preprocessor.features=64`."""
    found = _OVERRIDE.match(override)
    assert found is not None
    return override if found[2] in ("model", "trainer") else f"{found[1]}model.{override[found.end(1) :]}"


def _needs_hydra(content: dict[str, Any], path: Path, overrides: Sequence[str]) -> bool:
    """Whether the recipe draws on other files, or on Hydra's own settings."""
    roots = {found[2] for found in map(_OVERRIDE.match, overrides) if found and found[2] not in ("", *content)}
    names_a_group = any(root.startswith("hydra") or (path.parent / root).is_dir() for root in roots)
    return "defaults" in content or "hydra" in content or names_a_group or "${hydra:" in repr([content, overrides])


def _quoted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _quoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_quoted, value))
    return QuotedString(value, Quote.double) if isinstance(value, str) else value


def _brief(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if not line.startswith((" ", "See http"))]
    return " ".join(lines[:2]).replace(composition.NAME, "the recipe")
