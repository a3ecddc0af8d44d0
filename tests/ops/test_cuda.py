"""What only a real GPU can show. These need torch and Triton, not NeMo."""

import pytest
import torch

from nemo_ext.cli.bench.kernels.contenders import ASR_RECIPE, AgainstReference, noise_batch

pytestmark = pytest.mark.cuda

DEVICE = torch.device("cuda", 0)


def pipeline(backend, training, device=DEVICE):
    sides = AgainstReference(device, backend)
    return sides.front_end(ASR_RECIPE, training).ours, sides.spec_augment(stock_legacy=False, our_legacy=False).ours


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_nothing_syncs_with_the_host(backend):
    (front_end, augment), batch = pipeline(backend, True), noise_batch(DEVICE, rows=4, seconds=2, shortest=0.01)
    augment(*front_end(*batch))
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = augment(*front_end(*batch))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_captured_graph_draws_fresh_dither_and_masks_on_each_replay(backend):
    (front_end, augment), (audio, lengths) = pipeline(backend, True), noise_batch(DEVICE, rows=4, seconds=2)
    audio *= 1e-3
    augment(*front_end(audio, lengths))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        features, frames = front_end(audio, lengths)
        masked = augment(features, frames)
    replays = []
    for _ in range(2):
        graph.replay()
        replays.append((features.clone(), masked == 0))
    assert not any(map(torch.equal, *replays))


def test_kernels_run_on_the_current_stream():
    (front_end, _), (audio, lengths) = pipeline("triton", False), noise_batch(DEVICE, rows=4, seconds=2)
    expected, late = pipeline("torch", False)[0](audio, lengths)[0], torch.zeros_like(audio)
    front_end(late, lengths)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would read `late` while it is still silent
        result = front_end(late.copy_(audio), lengths)[0]
    torch.cuda.synchronize()
    torch.testing.assert_close(result, expected, atol=2e-3, rtol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_the_tensors_own_device():
    second = torch.device("cuda", 1)
    batch = noise_batch(second, rows=2, seconds=1)
    ours, reference = (pipeline(backend, False, second)[0](*batch)[0] for backend in ("triton", "torch"))
    torch.testing.assert_close(ours, reference, atol=2e-3, rtol=0)


def test_a_batch_of_more_than_two_to_the_31_framed_samples_is_right():
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    audio, lengths = noise_batch(DEVICE, rows=1)
    result = pipeline("triton", False)[0](audio.repeat(2700, 1), lengths.repeat(2700))[0]
    torch.testing.assert_close(result[-1:], pipeline("torch", False)[0](audio, lengths)[0], atol=2e-3, rtol=0)
