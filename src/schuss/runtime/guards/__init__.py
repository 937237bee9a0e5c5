"""Detects, before each step, any change to a tensor whose address kernels hold."""
