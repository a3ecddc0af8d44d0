import importlib
import inspect
import re

import pytest

from tests.private_names import asr, data, tts


@pytest.mark.parametrize(("module", "name"), sorted({*asr.NAMES, *data.NAMES, *tts.NAMES}))
def test_a_private_name_that_we_use_still_exists(module, name):
    *owners, attribute = name.split(".")
    owner = importlib.import_module(module)
    for part in owners:
        owner = getattr(owner, part)
    if not hasattr(owner, attribute):
        assert inspect.isclass(owner)
        sources = [inspect.getsource(base) for base in owner.__mro__ if base.__module__ not in ("builtins", "abc")]
        assert any(re.search(rf"\.{attribute}\b[^=\n(]*=[^=]|^\s+{attribute}:", source, re.M) for source in sources)
