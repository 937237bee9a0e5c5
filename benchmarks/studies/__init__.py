"""The training studies that the manual cites."""
