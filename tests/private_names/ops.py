"""Private names of torch and numba."""

NAMES = [
    ("numba.core.caching", "FunctionCache._impl"),
    ("numba.core.caching", "FunctionCache._index_key"),
    ("nemo_ext.ops.simd", "log._cache"),  # any of numba's dispatchers
    ("torch", "_C"),
    ("torch", "_has_compatible_shallow_copy_type"),
    ("torch", "Tensor._version"),
    ("torch", "ops.aten._local_scalar_dense"),
    ("torch.compiler", "_is_exporting_flag"),
    ("torch.nn", "Module._buffers"),
    ("torch.nn", "Module._modules"),
    ("torch.nn", "Module._parameters"),
]
