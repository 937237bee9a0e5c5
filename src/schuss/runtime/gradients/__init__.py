"""Gradients that are stored as 8-bit quantized values."""
