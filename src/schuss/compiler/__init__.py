"""Traces tensor operations into a graph, and partitions the graph into kernels.

The compiler is independent of algorithms, options and storage formats.
"""
