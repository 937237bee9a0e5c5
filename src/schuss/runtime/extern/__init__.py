"""Runs the operations that kernels cannot express, such as matrix products, through torch."""
