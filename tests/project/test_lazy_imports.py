"""schuss does not rely on the side effects of imports that `sys.set_lazy_imports` defers."""

import ast
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import schuss
from schuss.optimizers import OPTIMIZERS_BY_NAME

# torch 2.16 cannot be imported lazily, so the filter defers only our own import statements.
PRELUDE = """
import sys
sys.set_lazy_imports_filter(lambda importer, *_: importer.startswith(("schuss", "__main__")))
sys.set_lazy_imports("all")
import pickle
import torch
import schuss

param = torch.zeros(2, requires_grad=True)
param.grad = torch.tensor([-3.0, 3.0])
"""
EPILOGUE = """
optimizer.step()
from schuss.torch_api.registry import OPTIMIZERS_BY_NAME
print((optimizer.param_groups[0]["params"][0].tolist(), sorted(OPTIMIZERS_BY_NAME)))
"""
LION_GROUPS = "[{'params': [param], 'algorithm': 'lion', 'lr': 0.5}]"


def assert_lion_steps_with_lazy_imports(statements, stdin=b""):
    """Run `statements`, which define `optimizer`, in a new process, and check one step."""
    command = [sys.executable, "-W", "error::UserWarning", "-c", PRELUDE + statements + EPILOGUE]
    output = subprocess.check_output(command, input=stdin)
    values, registered_names = ast.literal_eval(output.decode())
    assert values == [0.5, -0.5]
    built_in_names = [
        name for name, cls in OPTIMIZERS_BY_NAME.items() if cls.__module__.startswith("schuss.")
    ]
    assert registered_names == sorted(built_in_names)


def test_create_finds_every_built_in_optimizer():
    assert_lion_steps_with_lazy_imports("optimizer = schuss.create('lion', [param], lr=0.5)")


@pytest.mark.slow
def test_classic_optimizer_finds_the_algorithm_of_a_group():
    assert_lion_steps_with_lazy_imports(f"optimizer = schuss.classic.SGD({LION_GROUPS})")


@pytest.mark.slow
def test_unpickled_optimizer_finds_the_algorithm_of_a_group():
    param = torch.zeros(2, requires_grad=True)
    optimizer = schuss.SGD([{"params": [param], "algorithm": "lion", "lr": 0.5}])
    statements = """
optimizer = pickle.load(sys.stdin.buffer)
optimizer.param_groups[0]["params"][0].grad = param.grad
"""
    assert_lion_steps_with_lazy_imports(statements, stdin=pickle.dumps(optimizer))


@pytest.mark.slow
@pytest.mark.needs("Triton")
def test_generated_triton_kernel_compiles():
    """Triton's compiler reads a kernel's globals as a dict, which does not resolve lazy imports."""
    statements = """
from triton.backends.compiler import GPUTarget
from schuss.backends.triton import codegen, jit

kernel = jit.define_kernel(codegen._IMPORTS + '''
@triton.jit
def KERNEL_NAME(pointer):
    tl.store(pointer, reduce_max(tl.load(pointer + tl.arange(0, 4)), 0))
'''.replace("KERNEL_NAME", codegen.KERNEL_NAME))
print(jit.compile_kernel(kernel, {"pointer": "*fp32"}, GPUTarget("cuda", 80, 32)).asm["ptx"])
"""
    command = [sys.executable, "-c", PRELUDE + statements]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    assert "st.global" in subprocess.check_output(command, env=environment, text=True)


def test_no_import_statement_exists_only_for_its_side_effects():
    """ruff reports an unused import unless it is exempted, so look for the exemptions."""
    paths = Path(schuss.__file__).parent.rglob("*.py")
    assert [path for path in paths if "F401" in path.read_text(encoding="utf-8")] == []
