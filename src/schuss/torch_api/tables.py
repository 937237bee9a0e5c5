"""A table that renders as text in a terminal, and as HTML in a notebook."""

import html
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple


class Column(NamedTuple):
    header: str
    alignment: Literal["<", ">"]
    cells: Sequence[str]


class Table(ABC):
    @abstractmethod
    def _build_columns(self) -> list[Column]: ...

    def __repr__(self) -> str:
        def pad_cells(column: Column) -> list[str]:
            texts = [column.header, *column.cells]
            width = max(map(len, texts))
            return [f"{text:{column.alignment}{width}}" for text in texts]

        lines = zip(*map(pad_cells, self._build_columns()), strict=True)
        return "\n".join("  ".join(line).rstrip() for line in lines)

    def _repr_html_(self) -> str:
        def render_cells(column: Column) -> list[str]:
            style = f'style="text-align: {"left" if column.alignment == "<" else "right"}"'
            tagged_cells = [("th", column.header), *(("td", cell) for cell in column.cells)]
            return [f"<{tag} {style}>{html.escape(text)}</{tag}>" for tag, text in tagged_cells]

        lines = zip(*map(render_cells, self._build_columns()), strict=True)
        rows = "".join(f"<tr>{''.join(line)}</tr>" for line in lines)
        return f"<table>{rows}</table>"
