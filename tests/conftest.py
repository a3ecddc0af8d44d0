import pytest
import torch

from nemo_ext.data.synthetic_speech import write_corpus


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The manifest of 24 strings of spoken digits at 16 kHz."""
    return write_corpus(tmp_path_factory.mktemp("corpus") / "digits.json", 24)
