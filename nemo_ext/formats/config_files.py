"""Reading the YAML files that users write, with errors that name the file and the line."""

import io
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_ext.errors import InputError
from nemo_ext.formats.files import open_binary


def read_yaml(path: str | Path) -> Any:
    """Parse as OmegaConf does (`1e-5` is a number), into plain dicts and lists with `${...}` left as it is."""
    with open_binary(path) as stream:
        return parse_yaml(stream.read(), str(path))


def parse_yaml(raw: bytes, origin: str) -> Any:
    try:
        return OmegaConf.to_container(OmegaConf.load(io.BytesIO(raw)))
    except yaml.reader.ReaderError as error:
        line = raw.count(b"\n", 0, error.position) + 1
        raise InputError(f"{origin}, line {line}: not UTF-8 text; save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{where}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError, RecursionError) as error:
        raise InputError(f"{origin}: not a YAML config: {str(error).splitlines()[0]}") from None
