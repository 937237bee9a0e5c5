"""Parses, builds and validates an optimizer's parameter groups."""
