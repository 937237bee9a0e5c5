"""Collectives of a step: all-reduces of partial results, and exchanges of unsharded matrices."""
