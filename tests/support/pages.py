"""Runs the code of a page of the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def read_code_blocks(page):
    """Return the Python blocks of `page`, a name in docs/ or an absolute path."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def execute_sources(sources, page):
    """Execute `sources` in order in one namespace, and return it."""
    namespace = {"__name__": "recipe"}
    for source in sources:
        exec(compile(source, page, "exec"), namespace)
    return namespace
