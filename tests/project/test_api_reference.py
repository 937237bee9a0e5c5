"""The API reference covers every public name, and every argument of each optimizer."""

import inspect
import re

import pytest

import schuss

from support.pages import ROOT

OPTIMIZER_NAMES = [
    name
    for name in schuss.__all__
    if inspect.isclass(member := getattr(schuss, name))
    and issubclass(member, schuss.Optimizer)
    and "__init__" in vars(member)
]


def test_reference_page_has_an_entry_for_every_public_name():
    text = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert sorted(re.findall(r"(?m)^::: schuss\.(\w+)$", text)) == sorted(schuss.__all__)


@pytest.mark.parametrize("name", OPTIMIZER_NAMES)
def test_optimizer_docstring_lists_every_argument_and_the_shared_options(name):
    optimizer_class = getattr(schuss, name)
    arguments_section = inspect.getdoc(optimizer_class).partition("\nArgs:\n")[2]
    documented_names = re.findall(r"(?m)^    \**(\w+):", arguments_section)
    assert documented_names == list(inspect.signature(optimizer_class).parameters)
    assert "`schuss.Options`" in arguments_section


def test_options_page_lists_every_shared_option():
    text = (ROOT / "docs" / "options.md").read_text("utf-8")
    first_column = " ".join(re.findall(r"(?m)^\| (.*?) \|", text))
    assert schuss.Options.__optional_keys__ <= set(re.findall(r"`(\w+)`", first_column))
