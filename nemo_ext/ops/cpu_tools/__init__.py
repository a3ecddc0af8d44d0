"""What the numba kernels share: SIMD vectors, their maths, and threads."""
