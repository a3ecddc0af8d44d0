"""A second torch device, "sim:0", whose memory is really the host's.

It behaves like a GPU where placement is concerned: an op that mixes devices raises, live bytes are counted, memory
can run out, and autocast lowers precision. `install` changes torch for good, so call it only in a process of its own.
"""

import functools
import weakref
from dataclasses import dataclass

import torch
from torch.utils import backend_registration

NAME = "sim"
_KEY = "PrivateUse1"
_CPU = torch.device("cpu")
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TAKE_HOST_INDICES = {"aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"}
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
# Composite ops that would otherwise look for a kernel of this backend's own.
_WHOLE_OPS = ("convolution", "convolution_backward", "native_layer_norm", "native_layer_norm_backward")
_LOW_PRECISION_OPS = ("linear", "matmul", "conv1d", "conv_transpose1d", "scaled_dot_product_attention")
_libraries = []  # A library's kernels go when it is collected.


@dataclass
class Memory:
    live: int = 0
    limit: float = float("inf")


memory = Memory()
pinned_addresses = set()


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        """Kernels draw from the CPU's generator, which the caller restores too."""


def _is_simulated(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu and not value.is_meta


def _map(function, value):
    """`torch.utils._pytree.tree_map`, for what ops take and give, and many times faster."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([_map(function, item) for item in value])
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    return function(value)


def _release(size, _host_storage):
    memory.live -= size


def _claim(host_storage):
    """The same bytes as a device storage, counted until it is freed."""
    size = host_storage.nbytes()
    if memory.live + size > memory.limit:
        raise torch.OutOfMemoryError(f"{NAME} is out of memory")
    storage = torch._C._construct_storage_from_data_pointer(host_storage.data_ptr(), install(), size)
    memory.live += size
    weakref.finalize(storage, _release, size, host_storage).atexit = False
    return storage


def _host_alias(storage):
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())


def _point_at(tensor, storage, offset, shape, stride=()):
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, tensor, storage, offset, shape, stride)
    return tensor


def _layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _as_device(host):
    return _point_at(
        torch._C._acc.create_empty_tensor((0,), host.dtype), _claim(host.untyped_storage()), *_layout(host)
    )


def _as_host(tensor):
    if not _is_simulated(tensor):
        return tensor
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    host = torch.empty(0, dtype=tensor.dtype).set_(_host_alias(tensor.untyped_storage()), *_layout(tensor))
    return host.conj() if tensor.is_conj() else host


@functools.cache
def _tensor_positions(op):
    return [position for position, formal in enumerate(op._schema.arguments) if str(formal.type) == "Tensor"]


def _run_on_host(op, *args, **kwargs):
    inputs = {}

    def lower(value):
        if not isinstance(value, torch.Tensor):
            return _CPU if isinstance(value, torch.device) else value
        if value.is_cpu:
            is_index = op._schema.name in _TAKE_HOST_INDICES and any(value is index for index in args[1])
            if value.dim() > 0 and not is_index:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {NAME} and cpu")
            return value
        host = _as_host(value)
        inputs[id(host)] = (host, value, host.data_ptr())
        return host

    def lift(host):
        if not isinstance(host, torch.Tensor):
            return host
        if id(host) not in inputs:
            return _as_device(host)
        _, tensor, address = inputs[id(host)]  # An in-place or `out=` result, which the op may have resized.
        if host.data_ptr() != address:
            return _point_at(tensor, _claim(host.untyped_storage()), *_layout(host))
        return tensor if host.shape == tensor.shape else _point_at(tensor, tensor.untyped_storage(), *_layout(host))

    # A number passed for a tensor arrives unwrapped, and only the overload packet takes it so.
    has_number = any(isinstance(args[at], int | float) for at in _tensor_positions(op) if at < len(args))
    return _map(lift, (op.overloadpacket if has_number else op)(*_map(lower, args), **_map(lower, kwargs)))


def _empty(size, dtype=None, memory_format=None, **_):
    return _as_device(torch.empty(size, dtype=dtype, memory_format=memory_format or torch.contiguous_format))


def _empty_strided(size, stride, dtype=None, **_):
    return _as_device(torch.empty_strided(size, stride, dtype=dtype))


def _copy(source, target, non_blocking=False):
    _as_host(target).copy_(_as_host(source))
    return target


def _resize(tensor, size, memory_format=None):
    if tuple(size) == tuple(tensor.shape):
        return tensor
    host = _as_host(tensor).clone().resize_(size)
    return _point_at(tensor, _claim(host.untyped_storage()), *_layout(host))


def _set_storage(tensor, storage):
    return _point_at(tensor, storage, 0, (storage.nbytes() // tensor.element_size(),), (1,))


def _autocast(op, dtype=None):
    def kernel(*args, **kwargs):
        def cast(value):
            castable = _is_simulated(value) and value.is_floating_point()
            return value.to(dtype or torch.get_autocast_dtype(NAME)) if castable else value

        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
            return op(*_map(cast, args), **_map(cast, kwargs))

    return kernel


def _pin(tensor):
    if tensor.untyped_storage().data_ptr() in pinned_addresses:
        return tensor
    copy = tensor.clone()
    address = copy.untyped_storage().data_ptr()
    pinned_addresses.add(address)
    weakref.finalize(copy.untyped_storage(), pinned_addresses.discard, address)
    return copy


def _library(namespace):
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    return _libraries[-1]


def _register_kernels():
    _library("_").fallback(_run_on_host, _KEY)
    _library("_").fallback(torch.library.fallthrough_kernel, f"Autocast{_KEY}")
    aten = _library("aten")
    aten.impl("empty.memory_format", _empty, _KEY)
    aten.impl("empty_strided", _empty_strided, _KEY)
    aten.impl("_copy_from", _copy, _KEY)
    aten.impl("resize_", _resize, _KEY)
    aten.impl("set_.source_Storage", _set_storage, _KEY)
    aten.impl("set_.source_Storage_storage_offset", _point_at, _KEY)
    for name in _VIEWS:
        op = getattr(torch.ops.aten, name).default
        aten.impl(name, lambda *args, op=op, **kwargs: op.redispatch(_CPU_KEYS, *args, **kwargs), _KEY)
    for name in _WHOLE_OPS:
        op = getattr(torch.ops.aten, name).default
        aten.impl(name, lambda *args, op=op, **kwargs: _run_on_host(op, *args, **kwargs), _KEY)
    for name in _LOW_PRECISION_OPS:
        aten.impl(name, _autocast(getattr(torch.ops.aten, name).default), f"Autocast{_KEY}")
    aten.impl("cross_entropy_loss", _autocast(torch.ops.aten.cross_entropy_loss, torch.float32), f"Autocast{_KEY}")
    for key in (_KEY, f"Autograd{_KEY}"):  # As on CUDA, moving a parameter keeps its identity.
        aten.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)


def _replace_allocator_calls():
    """There is no C++ allocator, so whatever asks it for a storage (`deepcopy`, `torch.save`) goes by the host."""
    storage = torch.UntypedStorage
    clone, cpu = storage.clone, storage.cpu
    storage.clone = lambda self: _claim(clone(_host_alias(self))) if self.device.type == NAME else clone(self)
    storage.cpu = lambda self: clone(_host_alias(self)) if self.device.type == NAME else cpu(self)
    torch.serialization.register_package(5, lambda self: "cpu" if self.device.type == NAME else None, lambda *_: None)
    torch.Tensor.pin_memory = _pin
    torch.Tensor.is_pinned = lambda self: self.untyped_storage().data_ptr() in pinned_addresses


def carry_collectives_by_gloo():
    """Let `torch.distributed`, and so DDP, work on simulated tensors."""
    c10d = _library("c10d")
    for name in ("allreduce_", "broadcast_", "allgather_"):

        def kernel(*args, op=getattr(torch.ops.c10d, name).default, **kwargs):  # noqa: B008
            _, work = op(*_map(_as_host, args), **kwargs)
            torch.distributed.Work.unbox(work).wait()
            return args[0], work

        c10d.impl(name, kernel, _KEY)


@functools.cache
def install():
    """Add the device to this process and return it."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, backend_module=_Backend())
    _register_kernels()
    _replace_allocator_calls()
    return torch.device(NAME, 0)
