import pytest
import torch

from tests.support.targets import TARGETS


@pytest.fixture(params=[each for each in TARGETS if each.values[0].backend == "triton"])
def device(request):
    """Where the Triton kernels run: on the GPU, or else in the interpreter, whose every address is then checked."""
    from tests.support.interpreter import checked_accesses

    if request.param.device == "cpu":
        with checked_accesses():
            yield "cpu"
    else:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # or float32 stock would be easy to match
            yield "cuda"


@pytest.fixture
def plain_convolutions():
    """On a CPU without half-precision units, oneDNN takes minutes over stock's small convolutions."""
    enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    yield
    torch.backends.mkldnn.enabled = enabled
