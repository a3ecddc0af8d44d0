"""The `target` fixture for modules whose tests take seconds in Triton's interpreter, and no time elsewhere."""

import pytest

from tests.support.targets import TARGETS


def slow_in_the_interpreter():
    """Assign the result to `target` in a test module."""
    marked = [
        pytest.param(*each.values, id=each.id, marks=[*each.marks, pytest.mark.slow])
        if "interpreted" in each.id
        else each
        for each in TARGETS
    ]

    @pytest.fixture(params=marked)
    def target(request):
        return request.param

    return target
