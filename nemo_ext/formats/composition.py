"""Composing a recipe from its `defaults` with Hydra, within one budget for all of its files."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.types import RunMode
from omegaconf import OmegaConf

from nemo_ext.formats.budget import off_the_clock, within_budget
from nemo_ext.formats.config_files import MAX_VALUES, check_values, count_values, parse_yaml, read_yaml, to_yaml

NAME = "nemo_ext_user_recipe"

_MAX_VALUES_IN_A_FILE = 50_000
# Hydra copies a config many times over. These are about three times what it needs.
_SECONDS_A_VALUE, _BYTES_A_VALUE = 1e-3, 10_000


class _MeasuredFolder(FileConfigSource):
    """A Hydra plugin that sizes each file before Hydra reads it. Hydra copies its sources, so the class keeps count."""

    values: ClassVar[dict[str, int]] = {}
    files_read: ClassVar[list[Path]] = []

    @staticmethod
    def scheme() -> str:
        return "nemo-ext"

    def load_config(self, config_path: str) -> Any:
        self.files_read.append(file := Path(self.path, self._normalize_file_name(config_path)))
        with off_the_clock():
            self.values[config_path] = check_values(count_values(read_yaml(file)), _MAX_VALUES_IN_A_FILE, file)
            check_values(sum(self.values.values()), MAX_VALUES, f"{file}, with the recipe's other files,")
            return super().load_config(config_path)


def compose(content: dict[str, Any], path: Path, overrides: Sequence[str], files_read: list[Path]) -> dict[str, Any]:
    """`content` is that of `path`. `files_read` gains the others."""
    values = _MeasuredFolder.values = {NAME: check_values(count_values(content), _MAX_VALUES_IN_A_FILE, path)}
    _MeasuredFolder.files_read = files_read
    version.setbase("1.1")  # NeMo's scripts'
    Plugins.instance().register(_MeasuredFolder)
    ConfigStore.instance().store(NAME, OmegaConf.create(content))
    hydra = ConfigLoaderImpl(create_config_search_path(f"{_MeasuredFolder.scheme()}://{path.parent.absolute()}"))
    refusal = (
        f"{path}: a defaults list or an override leads back to itself, or expands nearly without end; remove that."
    )
    list_defaults = partial(hydra.compute_defaults_list, NAME, list(overrides), RunMode.RUN)
    defaults = within_budget(list_defaults, refusal, more_seconds=values[NAME] * _SECONDS_A_VALUE).defaults
    total = sum(values.get(str(each.config_path), 0) for each in defaults)
    check_values(total, MAX_VALUES, f"{path}, with its defaults,")
    merge = partial(hydra.load_configuration, NAME, list(overrides), RunMode.RUN, from_shell=False)
    merged = within_budget(merge, refusal, more_seconds=total * _SECONDS_A_VALUE, more_bytes=total * _BYTES_A_VALUE)
    composed: Any = OmegaConf.to_container(merged)
    settings = composed.pop("hydra")
    if "${hydra:" in (text := to_yaml(composed)):
        # That resolver reads the settings of a running Hydra app, so they are put where a plain key finds them.
        composed = parse_yaml(text.replace("${hydra:", "${hydra.").encode(), str(path)) | {"hydra": settings}
    return composed
