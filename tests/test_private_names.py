import importlib
import inspect
import pkgutil
import re

import pytest

from tests import private_names
from tests.private_names.usage import borrowed_names

LISTS = [f"tests.private_names.{module.name}" for module in pkgutil.iter_modules(private_names.__path__)]
NAMES = sorted({entry for name in LISTS for entry in getattr(importlib.import_module(name), "NAMES", [])})


def test_every_private_name_that_we_use_is_listed():
    listed = {part for entry in NAMES for dotted in entry for part in dotted.split(".")}
    assert sorted(borrowed_names() - listed) == []


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_a_private_name_that_we_use_still_exists(module, name):
    *owners, attribute = name.split(".")
    owner = importlib.import_module(module)
    for part in owners:
        owner = getattr(owner, part)
    if not hasattr(owner, attribute):
        assert inspect.isclass(owner)
        sources = [inspect.getsource(base) for base in owner.__mro__ if base.__module__ not in ("builtins", "abc")]
        assert any(re.search(rf"\.{attribute}\b[^=\n(]*=[^=]|^\s+{attribute}:", source, re.M) for source in sources)
