"""The `llvm` backend: SIMD kernels for the host CPU, run on torch's intra-op thread pool."""
