"""The `triton` backend: GPU kernels, each launched once for all tensors of a bucket."""
