"""Binds tensors to compiled programs, guards them, and runs a step. It imports no optimizer."""
