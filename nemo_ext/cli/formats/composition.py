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

from nemo_ext.cli.formats.budget import off_the_clock, within_budget
from nemo_ext.config_files import LIMITS, check_count, count_values, parse_yaml, read_yaml, to_yaml

NAME = "nemo_ext_user_recipe"

_MAX_VALUES_IN_A_FILE = 50_000
# Hydra copies a config many times over. These are about three times what it needs.
_SECONDS_A_VALUE, _BYTES_A_VALUE = 1e-3, 10_000


class _Folder(FileConfigSource):
    """A Hydra plugin that lets us read each file. Hydra copies its sources, so the reader is the class's."""

    read: ClassVar[Callable[[str, Path], Any]]

    @staticmethod
    def scheme() -> str:
        return "nemo-ext"

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        with off_the_clock():
            config = _Folder.read(config_path, file)
        return ConfigResult(self.provider, self.path, config, self._get_header_dict(file.read_text("utf-8", "ignore")))


def compose(content: Any, path: Path, overrides: Sequence[str], view: Callable[[Any], Any], files: list[Path]) -> Any:
    """`content` is that of `path`, and `files` gains the others. Hydra is given the `view` of each."""
    held, shown = dict[str, int](), dict[str, int]()

    def read(name: str, file: Path) -> Any:
        files.append(file)
        whole = content if name == NAME else read_yaml(file)
        held[name], shown[name] = count_values(whole), count_values(part := view(whole))
        check_count(held[name], _MAX_VALUES_IN_A_FILE, "values", file)
        check_count(sum(held.values()), LIMITS["values"], "values with its defaults", path)
        return OmegaConf.create(part)

    _Folder.read = read
    version.setbase("1.1")  # NeMo's scripts'
    Plugins.instance().register(_Folder)
    ConfigStore.instance().store(NAME, read(NAME, path))
    hydra = ConfigLoaderImpl(create_config_search_path(f"{_Folder.scheme()}://{path.parent.absolute()}"))
    refusal = f"{path}: a defaults list or an override leads back to itself, or expands nearly without end; mend that."
    list_defaults = partial(hydra.compute_defaults_list, NAME, list(overrides), RunMode.RUN)
    listed = within_budget(list_defaults, refusal, more_seconds=shown[NAME] * _SECONDS_A_VALUE).defaults
    total, work = (sum(counts.get(str(each.config_path), 0) for each in listed) for counts in (held, shown))
    check_count(total, LIMITS["values"], "values with its defaults", path)
    merge = partial(hydra.load_configuration, NAME, list(overrides), RunMode.RUN, from_shell=False)
    merged = within_budget(merge, refusal, more_seconds=work * _SECONDS_A_VALUE, more_bytes=work * _BYTES_A_VALUE)
    composed: Any = OmegaConf.to_container(merged)
    settings = composed.pop("hydra")
    if "${hydra:" in repr(composed):
        # That resolver reads the settings of a running Hydra app, so they are put where a plain key finds them.
        return parse_yaml(to_yaml(composed).replace("${hydra:", "${hydra.").encode(), path) | {"hydra": settings}
    return composed
