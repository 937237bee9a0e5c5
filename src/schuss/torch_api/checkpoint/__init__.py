"""Saves and loads optimizer state. docs/formats.md describes the format."""
