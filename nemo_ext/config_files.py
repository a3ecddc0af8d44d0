"""Reading and writing YAML with OmegaConf's rules, but as plain dicts and lists, which is much faster."""

from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from omegaconf._utils import OmegaConfDumper, get_yaml_loader

from nemo_ext.errors import InputError
from nemo_ext.files import open_binary

# A model's config lists its vocabulary up to four times, so these leave room for 32,000 tokens.
LIMITS = {"bytes": 4 << 20, "values": 150_000, "interpolations": 2_000, "levels": 50}


class _Loader(yaml.CSafeLoader, get_yaml_loader()):  # type: ignore[misc]
    """OmegaConf's loader on libyaml's parser, which is ten times as fast."""


class _Dumper(yaml.CDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, OmegaConfDumper.str_representer)  # type: ignore[arg-type]


def read_yaml(path: str | Path) -> Any:
    """Plain dicts and lists, with `${...}` left as it is."""
    with open_binary(path) as stream:
        return parse_yaml(stream.read(LIMITS["bytes"] + 1), path)


def parse_yaml(raw: bytes, origin: str | Path) -> Any:
    check_count(len(raw), LIMITS["bytes"], "bytes", origin)
    try:
        _check_expanded_size(raw, origin)
        return {} if (content := yaml.load(raw, _Loader)) is None else content
    except InputError:
        raise
    except yaml.reader.ReaderError as error:
        line = raw.count(b"\n", 0, error.position) + 1
        raise InputError(f"{origin}, line {line}: {error.reason}; save the file as plain UTF-8 text.") from None
    except yaml.MarkedYAMLError as error:
        line = min(error.problem_mark.line + 1, len(raw.splitlines()))  # type: ignore[union-attr]
        raise InputError(f"{origin}, line {line}: not valid YAML: {error.problem}.") from None
    except (ValueError, TypeError, LookupError, AttributeError) as error:  # a tag such as `!!int` on another value
        raise InputError(f"{origin}: not a YAML config: {error}") from None


def to_yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


def count_values(content: Any) -> int:
    children = content.values() if isinstance(content, dict) else content if isinstance(content, list) else ()
    return 1 + sum(map(count_values, children))


def check_count(count: int, limit: int, unit: str, origin: str | Path) -> None:
    if count > limit:
        raise InputError(f"{origin} holds more than {limit:,} {unit}, which no real config needs; check the file.")


def _check_expanded_size(raw: bytes, origin: str | Path) -> None:
    """Count what the document holds once its aliases are written out, without writing them out."""
    total: Counter[str] = Counter()
    anchors: dict[str | None, dict[str, int]] = {}
    unclosed = []
    anchor_depths: dict[str | None, int] = {}
    inner_depths = [0]  # of the deepest member so far, for the document and each unclosed collection
    for event in yaml.parse(raw, _Loader):
        match event:
            case yaml.ScalarEvent(anchor=anchor, value=text):
                anchors[anchor] = {"values": 1, "bytes": len(text), "interpolations": text.count("${")}
                total.update(anchors[anchor])
            case yaml.AliasEvent(anchor=anchor):
                total.update(anchors.get(anchor))
                inner_depths[-1] = max(inner_depths[-1], anchor_depths.get(anchor, 0))
            case yaml.CollectionStartEvent(anchor=anchor):
                unclosed.append((anchor, total.copy()))
                anchors[anchor] = {"values": LIMITS["values"]}  # an alias inside its own anchor is infinite
                total.update(values=1)
                inner_depths.append(0)
            case yaml.CollectionEndEvent():
                anchor, before = unclosed.pop()
                anchors[anchor], anchor_depths[anchor] = total - before, inner_depths.pop() + 1
                inner_depths[-1] = max(inner_depths[-1], anchor_depths[anchor])
        for unit, count in (*total.items(), ("levels", len(unclosed) + inner_depths[-1])):
            check_count(count, LIMITS[unit], unit, origin)
