"""Private names of other libraries appear only in `_torch_internals.py`, and work as assumed."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import schuss
from schuss import _torch_internals

PACKAGE = Path(schuss.__file__).parent
LIBRARIES = ("torch", "llvmlite", "triton")
UNDOCUMENTED = ("triton.backends", "triton.compile", "triton.knobs", "triton.runtime")

_optimizer = torch.optim.SGD([torch.zeros(1)])
# Defining one of these in a subclass overrides torch's attribute, so the name is still torch's.
INHERITED = {*dir(torch.optim.lr_scheduler.StepLR(_optimizer, 1)), *dir(_optimizer), "_opt_called"}
# schuss may define these names too, but may access them only on `self`.
TENSOR_AND_MODULE_ATTRIBUTES = {*dir(torch.Tensor), *dir(nn.Module())}


def is_private(name):
    return bool(re.fullmatch(r"_{1,2}[a-zA-Z]\w*", name)) and not name.endswith("__")


def iter_defined_names(tree):
    """Yield the names of functions, classes, variables and attributes of `self` or `cls`."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                yield name


def iter_imports(tree):
    """Yield each import's line number, the name that it binds, and its full path."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            origin = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield node.lineno, alias.asname or alias.name, origin + alias.name


def iter_external_private_names(source, project_names):
    """Yield the line number and name of each private access that is not in `project_names`."""
    tree = ast.parse(source)
    imports = list(iter_imports(tree))
    import_paths = {name: path for _, name, path in imports}
    paths = [(line, path) for line, _, path in imports]
    project_names = project_names - INHERITED
    formatted = (node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr))
    fragments = {part for node in formatted for part in node.values}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=receiver, attr=name):
                root, _, rest = ast.unparse(node).partition(".")
                if re.fullmatch(r"[\w.]+", rest) and root in import_paths:
                    paths.append((node.lineno, f"{import_paths[root]}.{rest}"))
                on_self = ast.unparse(receiver) in ("self", "cls", "super()")
                is_external = name not in project_names or (
                    name in TENSOR_AND_MODULE_ATTRIBUTES and not on_self
                )
            case ast.Constant(str(name)) if node not in fragments:
                is_external = name not in project_names or name in TENSOR_AND_MODULE_ATTRIBUTES
                if re.fullmatch(r"\w+(\.\w+)+", name):
                    paths.append((node.lineno, name))
            case ast.FunctionDef(name=name) | ast.Name(name, ast.Store()):
                is_external = name in INHERITED
            case _:
                continue
        if is_external and is_private(name):
            yield node.lineno, name
    for line, path in paths:
        library, *parts = path.split(".")
        if library in LIBRARIES and (any(map(is_private, parts)) or path.startswith(UNDOCUMENTED)):
            yield line, path


def test_no_other_file_uses_a_private_name_of_a_library():
    sources = {path: path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
    project_names = {
        name for source in sources.values() for name in iter_defined_names(ast.parse(source))
    }
    project_names.add("_own")  # A key in the pickles of an optimizer.
    for name in ("_torch_internals.py", "integrations/_framework_internals.py"):
        del sources[PACKAGE / name]
    violations = [
        f"{path.relative_to(PACKAGE)}:{line}: {name}"
        for path, source in sources.items()
        for line, name in iter_external_private_names(source, project_names)
    ]
    assert not violations, "use a public name, or move these to _torch_internals.py"


@pytest.mark.parametrize(
    "source",
    [
        "module._modules",
        "tensor._values()",
        "param._never_seen_before = True",
        "getattr(tensor, '_spec', None)",
        "self._step_count = 1",
        "def _update_lr(self): ...",
        "import torch._dynamo",
        "import torch\ntorch._cached",
        "from torch.utils._pytree import tree_map",
        "from llvmlite.binding.ffi import _lib_wrapper as wrapper",
        "import triton.language as tl\ntl.core._cached",
        "import triton\ntriton.knobs.cache",
        "from triton.compiler import ASTSource",
        "sys.modules.get('torch.distributed._tensor')",
    ],
)
def test_scan_detects_each_kind_of_private_access(source):
    project_names = {"_cached", "_values", *iter_defined_names(ast.parse(source))}
    assert list(iter_external_private_names(source, project_names))


def test_scan_allows_project_names_and_dunders():
    source = "import torch\nself._values(other._cached, '_cached', torch.__version__)"
    assert not list(iter_external_private_names(source, {"_cached", "_values"}))


# The remaining tests check assumptions whose failure would cause a fallback or a wrong result.


def test_this_torch_lays_out_its_tensors_as_the_native_guard_expects():
    from schuss.runtime.binding.binding_set import select_guard_class
    from schuss.runtime.guards.native_guard import NativeGuard

    assert select_guard_class() is NativeGuard


@pytest.mark.needs("x86")
def test_bfloat16_detection_uses_existing_capability_keys():
    expected = torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported()
    assert _torch_internals.has_cpu_bfloat16_matmul() is expected
    assert {"amx_tile", "avx512_bf16"} <= torch.cpu.get_capabilities().keys()


def test_has_step_hooks_is_true_only_for_an_initialized_optimizer():
    assert _torch_internals.has_step_hooks(_optimizer)
    assert not _torch_internals.has_step_hooks(torch.optim.SGD.__new__(torch.optim.SGD))


@pytest.mark.needs("Triton")
def test_triton_accepts_every_compile_option():
    from triton.backends.nvidia import compiler

    from schuss.backends.triton import jit

    options = compiler.CUDAOptions(**jit._OPTIONS)  # `compile` would ignore unknown ones.
    assert not options.enable_fp_fusion
