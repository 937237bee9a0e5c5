"""A griffe extension for `make docs`, which adapts docstrings to Markdown."""

import re

import griffe

_DOCTEST = re.compile(r"(?m)^>>> .*(\n.+)*")
_PUBLIC_NAME = re.compile(r"(?<!`)`(schuss(\.\w+)+)`")


class DocstringMarkdown(griffe.Extension):
    """Fences doctests, whose `>>>` would be a quotation, and links each `schuss.<name>`."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            fenced = _DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
            obj.docstring.value = _PUBLIC_NAME.sub(r"[\g<0>][\1]", fenced)
