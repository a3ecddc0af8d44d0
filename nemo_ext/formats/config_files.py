"""Reading and writing YAML with OmegaConf's meaning, in bounded time, with errors that name the file and the line."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf._utils import OmegaConfDumper, get_yaml_loader
from yaml.cyaml import CParser  # type: ignore[attr-defined]

from nemo_ext.errors import InputError
from nemo_ext.formats.files import open_binary

# A model's config lists its vocabulary up to four times, so these leave room for 32,000 tokens.
MAX_BYTES = 4 << 20
MAX_VALUES = 150_000
MAX_INTERPOLATIONS = 2_000
_MAX_DEPTH = 50
_MAX_VALUE_CHARACTERS = 100_000


class _Loader(CParser, get_yaml_loader()):  # type: ignore[misc]
    """OmegaConf's loader on libyaml's parser, which is ten times as fast."""

    def __init__(self, stream: bytes) -> None:
        CParser.__init__(self, stream)
        yaml.constructor.SafeConstructor.__init__(self)
        yaml.resolver.Resolver.__init__(self)


class _Dumper(yaml.CDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, OmegaConfDumper.str_representer)  # type: ignore[arg-type]


def read_yaml(path: str | Path) -> Any:
    """Parse as OmegaConf does (`1e-5` is a number), into plain dicts and lists with `${...}` left as it is."""
    with open_binary(path) as stream:
        return parse_yaml(stream.read(MAX_BYTES + 1), str(path))


def parse_yaml(raw: bytes, origin: str) -> Any:
    if len(raw) > MAX_BYTES:
        raise _too_large(origin, f"is larger than {MAX_BYTES >> 20} MiB")
    try:
        _check_size(raw, origin)
        content = yaml.load(raw, _Loader)
        return {} if content is None else content
    except InputError:
        raise
    except yaml.reader.ReaderError as error:
        line = raw.count(b"\n", 0, error.position) + 1
        if "control characters" in error.reason:
            raise InputError(f"{origin}, line {line}: YAML allows no control characters; remove them.") from None
        raise InputError(f"{origin}, line {line}: not UTF-8 text; save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        last_line = len(raw.splitlines())  # libyaml puts the end of the file on a line after it
        where = f", line {min(error.problem_mark.line + 1, last_line)}" if error.problem_mark else ""
        raise InputError(f"{origin}{where}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(f"{origin}: not a YAML config: {str(error).splitlines()[0]}") from None


def to_yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def count_values(content: Any) -> int:
    children = content.values() if isinstance(content, dict) else content if isinstance(content, list) else ()
    return 1 + sum(map(count_values, children))


def check_values(count: int, most: int, origin: str | Path) -> int:
    if count > most:
        raise _too_large(str(origin), f"holds more than {most:,} values")
    return count


def _check_size(raw: bytes, origin: str) -> None:
    """Count what the document holds once its aliases are written out, without writing them out."""
    total = (0, 0, 0)  # values, characters and interpolations
    anchors: dict[str | None, tuple[int, ...]] = {}
    unclosed: list[tuple[str | None, tuple[int, int, int]]] = []
    for event in yaml.parse(raw, yaml.CSafeLoader):
        size: tuple[int, ...] = (0, 0, 0)
        if isinstance(event, yaml.ScalarEvent):
            size = anchors[event.anchor] = (1, len(event.value), event.value.count("${"))
            if len(event.value) > _MAX_VALUE_CHARACTERS:
                raise _too_large(origin, f"has a value of more than {_MAX_VALUE_CHARACTERS:,} characters")
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unclosed):
                raise _too_large(origin, f"has *{event.anchor} inside itself")
            size = anchors.get(event.anchor, size)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, total))
            size = (1, 0, 0)
            if len(unclosed) > _MAX_DEPTH:
                raise _too_large(origin, f"is nested more than {_MAX_DEPTH} deep")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            anchors[anchor] = tuple(now - then for now, then in zip(total, before, strict=True))
        values, characters, interpolations = total = (total[0] + size[0], total[1] + size[1], total[2] + size[2])
        if values > MAX_VALUES or characters > MAX_BYTES:
            raise _too_large(origin, f"holds more than {MAX_VALUES:,} values or {MAX_BYTES >> 20} MiB, with aliases")
        if interpolations > MAX_INTERPOLATIONS:
            raise _too_large(origin, f"holds more than {MAX_INTERPOLATIONS:,} interpolations")


def _too_large(origin: str, excess: str) -> InputError:
    return InputError(f"{origin} {excess}, which no real config needs; check that it is the right file.")
