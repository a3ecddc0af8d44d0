"""Spelling values so that Hydra's command line reads them back unchanged."""

from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType, Quote, QuotedString
from hydra.errors import HydraException


def as_override(value: Any) -> str | None:
    """`value`, with `${...}` unresolved, as the right side of an override. None if Hydra's grammar cannot say it."""
    text = Override(OverrideType.CHANGE, "key", None, _quoted(value)).get_value_element_as_str()
    try:
        read_back = OverridesParser.create().parse_override(f"key={text}").value()
    except HydraException:
        return None
    return text if repr(read_back) == repr(value) else None  # `==` would take 1 for True, and refuse NaN


def _quoted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _quoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_quoted, value))
    return QuotedString(value, Quote.double) if isinstance(value, str) else value
