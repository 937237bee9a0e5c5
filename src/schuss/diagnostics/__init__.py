"""Diagnostics: plots, the learning rate range test and the self-check."""
