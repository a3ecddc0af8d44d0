"""Spelling values so that Hydra's command line reads them back unchanged."""

import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException


def as_override(value: Any) -> str | None:
    """`value`, with `${...}` unresolved, as the right side of an override. None if Hydra's grammar cannot say it."""
    text = _spell(value)
    try:
        read_back = OverridesParser.create().parse_override(f"key={text}").value()
    except HydraException:
        return None
    return text if repr(read_back) == repr(value) else None  # `==` would take 1 for True, and refuse NaN


def _spell(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_spell_key(key)}:{_spell(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_spell, value)) + "]"
    if isinstance(value, str):
        return QuotedString(value, Quote.double).with_quotes()
    return "null" if value is None else repr(value)


def _spell_key(key: Any) -> str:
    """Keys take no quotes, only backslashes."""
    return re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", key) if isinstance(key, str) else _spell(key)
