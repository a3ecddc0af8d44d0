import copy
from unittest import mock

import pytest
import torch
from torch import nn

from nemo_ext.tts.offload import OffloadedModule
from tests.support.simulated_device_or_cuda import live_bytes, on_second_device, room_for

MIB = 2**20


def small_network(seed=0):
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))
    network[1].running_mean.normal_()
    return network.requires_grad_(False).eval()


def devices_of(module):
    return {tensor.device for tensor in (*module.parameters(), *module.buffers())}


def assert_same_weights(module, expected):
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False)


@pytest.mark.slow
@on_second_device
def test_an_uploaded_module_computes_what_a_moved_one_does(device):
    network, inputs = small_network(), torch.randn(3, 8, device=device)
    expected = copy.deepcopy(network).to(device)(inputs)
    offloaded = OffloadedModule(network, device)
    for _ in range(2):
        offloaded.upload()
        assert devices_of(network) == {device}
        assert torch.equal(network(inputs), expected)
        offloaded.evict()
        assert devices_of(network) == {torch.device("cpu")}


@pytest.mark.slow
@on_second_device
def test_eviction_frees_the_device_and_returns_to_the_same_pinned_memory(device):
    network = nn.Linear(512, 512, bias=False)
    offloaded = OffloadedModule(network, device)
    address, before = network.weight.data_ptr(), live_bytes(device)
    offloaded.upload()
    assert live_bytes(device) - before == MIB == offloaded.nbytes
    offloaded.evict()
    assert live_bytes(device) == before
    assert network.weight.data_ptr() == address
    assert network.weight.is_pinned()


@pytest.mark.slow
@on_second_device
def test_eviction_copies_nothing_back(device):
    network = small_network()
    offloaded = OffloadedModule(network, device)
    offloaded.upload()
    network[0].weight.data.zero_()  # Goes unnoticed, so only a copy could bring it to the host.
    offloaded.evict()
    assert_same_weights(network, small_network())


@pytest.mark.slow
@on_second_device
def test_a_module_that_starts_on_the_device_leaves_it(device):
    before = live_bytes(device)
    network = small_network().to(device)
    OffloadedModule(network, device)
    assert live_bytes(device) == before
    assert_same_weights(network, small_network())


@pytest.mark.slow
@on_second_device
def test_bytes_moves_and_seconds_are_counted_and_repeats_are_not(device):
    offloaded = OffloadedModule(nn.Linear(512, 512, bias=False), device)
    for move in ("evict", "upload", "upload", "evict", "evict", "upload"):
        getattr(offloaded, move)()
    stats = offloaded.stats
    assert (stats.uploads, stats.evictions, stats.bytes_uploaded, stats.bytes_copied_back) == (2, 1, 2 * MIB, 0)
    assert stats.seconds > 0


@pytest.mark.slow
@on_second_device
def test_tied_weights_and_views_stay_tied_and_are_counted_once(device):
    network = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6, bias=False))
    network[1].weight = weight = network[0].weight
    network.register_buffer("corner", weight.detach()[2:, 1:].T)
    expected = weight.detach().clone()
    offloaded = OffloadedModule(network, device)
    assert offloaded.nbytes == expected.nbytes
    for move in (offloaded.upload, offloaded.evict):
        move()
        assert network[0].weight is network[1].weight is weight
        assert network.corner.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr()
        assert torch.equal(network.corner.cpu(), expected[2:, 1:].T)


@pytest.mark.slow
@on_second_device
def test_every_dtype_and_shape_survives(device):
    network = nn.Module()
    values = [torch.tensor(3), torch.empty(0, 2), torch.tensor([True, False, True]), torch.randn(5).bfloat16()]
    values += [torch.randn(3, 1).expand(3, 4), torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), None]
    for index, value in enumerate(values):
        network.register_buffer(f"value{index}", value)
    expected = copy.deepcopy(network)
    offloaded = OffloadedModule(network, device)
    for move in (offloaded.upload, offloaded.evict):
        move()
        assert_same_weights(network, expected)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("uploaded", [False, True])
@pytest.mark.slow
@on_second_device
def test_loaded_weights_survive_later_moves(device, uploaded, assign):
    network = small_network()
    offloaded = OffloadedModule(network, device)
    if uploaded:
        offloaded.upload()
    network.load_state_dict(small_network(seed=1).state_dict(), assign=assign)
    for move in (offloaded.evict, offloaded.upload, offloaded.evict):
        move()
        assert_same_weights(network, small_network(seed=1))


@pytest.mark.slow
@on_second_device
def test_weights_moved_in_inference_mode_can_still_be_loaded(device):
    network = small_network()
    with torch.inference_mode():
        offloaded = OffloadedModule(network, device)
    for seed, move in enumerate((offloaded.upload, offloaded.evict), start=1):
        with torch.inference_mode():
            move()
        network.load_state_dict(small_network(seed).state_dict())
        assert_same_weights(network, small_network(seed))


@pytest.mark.slow
@on_second_device
def test_a_buffer_that_grows_on_the_device_is_kept(device):
    # A Conformer extends its table of positions when it meets a longer input.
    network = nn.Module()
    network.register_buffer("positions", torch.arange(4))
    offloaded = OffloadedModule(network, device)
    before = live_bytes(device)
    offloaded.upload()
    with torch.inference_mode():
        network.register_buffer("positions", torch.arange(9, device=device))
        offloaded.evict()
    assert live_bytes(device) == before
    offloaded.upload()
    assert network.positions.tolist() == list(range(9))
    assert offloaded.stats.bytes_copied_back == 9 * 8


@pytest.mark.slow
@on_second_device
def test_a_module_that_moved_itself_is_evicted_too(device):
    network = small_network()
    offloaded = OffloadedModule(network, device)
    before = live_bytes(device)
    network.to(device)
    offloaded.evict()
    assert live_bytes(device) == before
    assert_same_weights(network, small_network())


@pytest.mark.slow
@on_second_device
def test_a_shared_submodule_is_left_where_it_is(device):
    network = small_network()
    shared = network[1].to(device)
    offloaded = OffloadedModule(network, device, leave_alone=[shared])
    offloaded.upload()
    offloaded.evict()
    assert devices_of(shared) == {device}
    assert devices_of(network[0]) == {torch.device("cpu")}


@pytest.mark.slow
@on_second_device
def test_failing_to_pin_warns_once_and_carries_on(device):
    network = small_network()
    with (
        mock.patch.object(torch.Tensor, "pin_memory", side_effect=RuntimeError("no lockable memory")),
        pytest.warns(UserWarning, match="could not pin host memory for the ASR model.*no lockable memory") as caught,
    ):
        offloaded = OffloadedModule(network, device, name="the ASR model")
    offloaded.upload()
    assert len(caught) == 1
    assert not offloaded.pinned
    assert devices_of(network) == {device}
    assert_same_weights(network, small_network())


@pytest.mark.slow
@on_second_device
def test_a_module_that_does_not_fit_stays_whole_on_the_host_and_is_named(device):
    network = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(4)))
    expected = copy.deepcopy(network)
    offloaded = OffloadedModule(network, device, name="the ASR model")
    before = live_bytes(device)
    with room_for(device, 40 * MIB), pytest.raises(torch.cuda.OutOfMemoryError) as caught:
        offloaded.upload()
    assert f"the ASR model (64.0 MiB) does not fit on {device}" in str(caught.value)
    assert live_bytes(device) == before
    assert devices_of(network) == {torch.device("cpu")}
    offloaded.upload()
    assert_same_weights(network, expected)
    assert offloaded.stats.uploads == 1


def test_the_cpu_is_refused_as_a_device():
    with pytest.raises(ValueError, match="give an accelerator"):
        OffloadedModule(small_network(), "cpu")


@pytest.mark.cuda
def test_kernels_queued_after_an_upload_see_all_of_it():
    network = nn.Module()
    network.register_buffer("ones", torch.ones(64 * MIB, dtype=torch.int32))
    offloaded = OffloadedModule(network, "cuda")
    for _ in range(3):
        torch.zeros(64 * MIB, dtype=torch.int32, device="cuda")  # Leaves zeros in the block that the upload reuses.
        offloaded.upload()
        assert network.ones[-MIB:].sum().item() == MIB
        offloaded.evict()


@pytest.mark.cuda
def test_evicted_memory_serves_the_training_stream():
    offloaded = OffloadedModule(nn.Linear(4096, 4096, bias=False), "cuda")
    offloaded.upload()
    offloaded.evict()
    reserved = torch.cuda.memory_reserved()
    torch.empty(4096, 4096, device="cuda")
    assert torch.cuda.memory_reserved() == reserved
