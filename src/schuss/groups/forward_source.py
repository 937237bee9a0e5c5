"""Parse the source of a module's ``forward``, and find how it uses its attributes."""

import ast
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import FunctionType

from torch import nn


def list_attribute_accesses(module: nn.Module) -> list[str]:
    """List each ``self.name`` in ``forward`` and the methods it calls, if their source exists."""
    classes = (cls for cls in type(module).__mro__ if cls is not nn.Module)
    unvisited_methods = {name for cls in classes for name in vars(cls)}

    def visit_method(name: str) -> Iterator[str]:
        if name in unvisited_methods:
            unvisited_methods.remove(name)
            if method := parse_method(inspect.getattr_static(type(module), name)):
                yield from visit_node(method)

    def visit_node(node: ast.AST) -> Iterator[str]:
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                yield name
                yield from visit_method(name)
            case ast.Call():  # Arguments run first, as in `self.head(self.blocks(x))`.
                for operand in (*node.args, *node.keywords, node.func):
                    yield from visit_node(operand)
            case _:
                for child in ast.iter_child_nodes(node):
                    yield from visit_node(child)

    return list(visit_method("forward"))


def has_logit_scaling(module: nn.Module, head_name: str) -> bool:
    """Return whether ``forward`` always scales its logits, or the input of the head `head_name`."""
    statements = (
        statement for method in parse_forward_methods(module) for statement in method.body
    )
    return any(
        isinstance(statement, ast.Assign | ast.AugAssign | ast.Return)
        and any(isinstance(node, ast.Div | ast.Mult) for node in ast.walk(statement))
        and any(word in ast.unparse(statement) for word in ("logits", f"self.{head_name}"))
        for statement in statements
    )


def parse_forward_methods(module: nn.Module) -> list[ast.FunctionDef]:
    """Return the syntax trees of ``forward`` and of the inherited versions that it calls."""
    methods = []
    for cls in type(module).__mro__:
        if "forward" not in vars(cls):
            continue
        method = parse_method(vars(cls)["forward"])
        if method is None:
            break
        methods.append(method)
        if not any(getattr(node, "attr", None) == "forward" for node in ast.walk(method)):
            break
    return methods


def parse_method(method: object) -> ast.FunctionDef | None:
    """Return the syntax tree of `method`, or None if it is not a function with source."""
    return _parse_function(method) if inspect.isfunction(method) else None


@lru_cache(maxsize=256)
def _parse_function(function: FunctionType) -> ast.FunctionDef | None:
    try:
        # The `if` absorbs the indentation. `dedent` fails on a string literal that has none.
        source = inspect.getsource(function)
        tree = ast.parse(f"if True:\n{source}" if source[:1].isspace() else source)
    except (OSError, TypeError, SyntaxError):
        return None
    return next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
