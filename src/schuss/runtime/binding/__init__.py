"""Binds parameters and their state to kernels, and assigns them to buckets."""
