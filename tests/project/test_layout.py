"""Packages form layers, and the built-in optimizers use only the public API."""

import ast
import graphlib
import re
from pathlib import Path

import pytest
import torch

import schuss
from schuss.optimizers import OPTIMIZERS_BY_NAME

SOURCE_DIRECTORY = Path(schuss.__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(SOURCE_DIRECTORY).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in SOURCE_DIRECTORY.glob("schuss/**/*.py")
}
ENGINE = ["compiler", "backends", "state", "distributed", "rules", "options"]
ENGINE += ["lowering", "runtime"]
CORE = [*ENGINE, "torch_api"]
LAYERS = [
    "_torch_internals",
    "_linalg",
    "_locks",
    "_numbers",
    "_signatures",
    "_values",
    "_warnings",
    "_optimizer_wrappers",
    "groups",
    "schedules",
    *ENGINE,
    "torch_api",
]
LAYERS += ["language", "optimizers", "classic"]


def parse_module(module):
    return ast.parse(MODULES[module].read_text(encoding="utf-8"))


def get_imported_modules(module):
    """Return the schuss modules that `module` imports, even in functions or for type checking."""
    imported = set()
    for node in ast.walk(parse_module(module)):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            parts = (f"{node.module}.{alias.name}" for alias in node.names)
            imported |= {part if part in MODULES else node.module for part in parts}
    return imported & MODULES.keys()


def get_qualified_names(module):
    """Return every `a.b` that `module` accesses as an attribute or imports with `from a`."""
    names = set()
    for node in ast.walk(parse_module(module)):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            names.add(f"{node.value.id}.{node.attr}")
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def list_package_modules(*packages):
    return [name for name in MODULES if name.partition(".")[2].partition(".")[0] in packages]


def test_imports_have_no_cycle():
    order = list(
        graphlib.TopologicalSorter(
            {module: get_imported_modules(module) for module in MODULES}
        ).static_order()
    )
    assert order.index("schuss.compiler.program") < order.index("schuss")


@pytest.mark.parametrize("package", LAYERS)
def test_package_imports_only_lower_layers(package):
    allowed = set(list_package_modules(*LAYERS[: LAYERS.index(package) + 1]))
    assert list_package_modules(package)
    assert {
        other for module in list_package_modules(package) for other in get_imported_modules(module)
    } <= allowed


def test_built_in_optimizers_use_only_public_names():
    allowed = {
        "schuss.language",
        "schuss.groups",
        *list_package_modules("_linalg", "_signatures", "_warnings", "optimizers"),
    }
    private_names = {
        name for name in dir(schuss.AdamW([torch.zeros(1)])) if re.match("_[a-z]", name)
    }
    for module in set(list_package_modules("optimizers")) - {"schuss.optimizers"}:
        assert get_imported_modules(module) <= allowed, module
        names = {
            getattr(node, "attr", getattr(node, "name", getattr(node, "id", "")))
            for node in ast.walk(parse_module(module))
        }
        assert not names & private_names, module
    assert set(schuss.language.__all__) <= set(schuss.__all__)


def test_core_code_does_not_name_an_algorithm():
    exempt = ("schuss.torch_api.checkpoint.migration", "schuss.torch_api.checkpoint.converters")
    for module in (name for name in list_package_modules(*CORE) if not name.startswith(exempt)):
        tree = parse_module(module)
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""
        text = ast.unparse(tree).lower().replace("match_rms_adamw", "")  # torch's name of a scale
        assert not set(re.findall("[a-z]+", text)) & OPTIMIZERS_BY_NAME.keys(), module


@pytest.mark.parametrize(
    ("function_name", "wrapper_module"),
    [
        ("warnings.warn", "schuss._warnings"),
        ("warnings.warn_explicit", None),
        ("inspect.signature", "schuss._signatures"),
        ("inspect.getfullargspec", None),
        ("inspect.get_annotations", None),
        ("typing.get_type_hints", None),
    ],
)
def test_only_the_wrapper_module_uses_a_restricted_function(function_name, wrapper_module):
    """The listed functions bypass `SchussWarning`, or evaluate deferred annotations."""
    users = [module for module in MODULES if function_name in get_qualified_names(module)]
    assert users == ([wrapper_module] if wrapper_module else [])


def test_node_ids_are_identical_in_every_process(request):
    """xdist workers must collect equal ids, so no id may contain a set or an address."""
    unstable_pattern = re.compile(r"\{'[^']*', '| at 0x")
    assert [
        item.nodeid for item in request.session.items if unstable_pattern.search(item.name)
    ] == []
