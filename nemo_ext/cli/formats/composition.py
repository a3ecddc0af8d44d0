"""Composing a recipe from its `defaults` with Hydra, within one budget for all of its files."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import OmegaConf

from nemo_ext.cli.formats.budget import timer_paused, within_budget
from nemo_ext.config_files import LIMITS, check_count, count_values, parse_yaml, read_yaml, to_yaml

NAME = "nemo_ext_user_recipe"

_MAX_VALUES_IN_A_FILE = 50_000
# Hydra copies a config many times over. These are about three times what it needs.
_SECONDS_A_VALUE, _BYTES_A_VALUE = 1e-3, 10_000


class _Source(FileConfigSource):
    """A Hydra config source that loads files through `read`: a class attribute, since Hydra copies its sources."""

    read: ClassVar[Callable[[str, Path], Any]]

    @staticmethod
    def scheme() -> str:
        return "nemo-ext"

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        with timer_paused():
            config = _Source.read(config_path, file)
        return ConfigResult(self.provider, self.path, config, self._get_header_dict(file.read_text("utf-8", "ignore")))


def compose(
    content: Any, path: Path, overrides: Sequence[str], shorten: Callable[[Any], Any], files: list[Path]
) -> Any:
    """Merge `content`, the parsed file `path`, with its defaults and `overrides`, into plain dicts and lists.

    Args:
        shorten: applied to each file's content before Hydra gets it. The size limits count the whole file.
        files: each file that is read is appended.
    """
    file_sizes, built_sizes = dict[str, int](), dict[str, int]()

    def read(name: str, file: Path) -> Any:
        files.append(file)
        whole = content if name == NAME else read_yaml(file)
        part = shorten(whole)
        file_sizes[name], built_sizes[name] = count_values(whole), count_values(part)
        check_count(file_sizes[name], _MAX_VALUES_IN_A_FILE, "values", file)
        check_count(sum(file_sizes.values()), LIMITS["values"], "values with its defaults", path)
        return OmegaConf.create(part)

    _Source.read = read
    version.setbase("1.1")  # as in NeMo's scripts
    Plugins.instance().register(_Source)
    ConfigStore.instance().store(NAME, read(NAME, path))
    hydra = ConfigLoaderImpl(create_config_search_path(f"{_Source.scheme()}://{path.parent.absolute()}"))
    refusal = (
        f"{path}: a defaults list or an override leads back to itself, or expands nearly without end; simplify it."
    )
    list_defaults = partial(hydra.compute_defaults_list, NAME, list(overrides), RunMode.RUN)
    listed = within_budget(list_defaults, refusal, more_seconds=built_sizes[NAME] * _SECONDS_A_VALUE).defaults
    names = [str(each.config_path) for each in listed]  # a file counts as often as it is listed
    work = sum(built_sizes.get(name, 0) for name in names)
    check_count(sum(file_sizes.get(name, 0) for name in names), LIMITS["values"], "values with its defaults", path)
    merge = partial(hydra.load_configuration, NAME, list(overrides), RunMode.RUN, from_shell=False)
    merged = within_budget(merge, refusal, more_seconds=work * _SECONDS_A_VALUE, more_bytes=work * _BYTES_A_VALUE)
    composed: Any = OmegaConf.to_container(merged)
    settings = composed.pop("hydra")
    if "${hydra:" in repr(composed):
        # That resolver reads the settings of a running Hydra app, so they are put where a plain key finds them.
        return parse_yaml(to_yaml(composed).replace("${hydra:", "${hydra.").encode(), path) | {"hydra": settings}
    return composed
