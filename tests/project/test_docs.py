"""The examples in the README, the docs and docstrings run, and links resolve."""

import doctest
import importlib
import pkgutil
import re

import pytest
import torch

import schuss

from support.pages import ROOT, execute_sources, read_code_blocks

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
PAGES += [*sorted(ROOT.glob("docs/*.md"))]
# tests/integrations and tests/distributed run these pages.
SEPARATELY_TESTED_PAGES = {"trainers.md", "distributed.md"}
MODULES = [
    module.name
    for module in pkgutil.walk_packages(schuss.__path__, "schuss.")
    if not re.search(r"\.(triton|integrations\.)", module.name)
    and not module.name.endswith("__main__")
]


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    from accelerate.state import AcceleratorState

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if read_code_blocks(p) and p.name not in SEPARATELY_TESTED_PAGES],
    ids=lambda p: p.name,
)
def test_code_blocks_of_a_page_run(page):
    execute_sources(read_code_blocks(page), page.name)


@pytest.mark.parametrize("seed", range(8))
def test_introductory_example_converges_for_each_seed(seed):
    torch.manual_seed(seed)
    assert execute_sources(read_code_blocks("index.md"), "index.md")["loss"] < 0.01


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_docstring_examples_pass():
    names = {"torch": torch, "schuss": schuss}
    results = [doctest.testmod(importlib.import_module(m), extraglobs=names) for m in MODULES]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 20


def test_getting_started_page_lists_each_job_script():
    listed = set(re.findall(r"`examples/(\w+\.py)`", (ROOT / "docs" / "index.md").read_text()))
    scripts = {path.name for path in ROOT.glob("examples/*.py")}
    assert listed == scripts - {"digits.py", "finetune.py"}
