"""A program that follows a released manual keeps working."""

import json
import re
import textwrap

import pytest

from support import releases
from support.pages import ROOT, execute_sources
from support.world import run_on_ranks

DATA = ROOT / "tests" / "data"
PROGRAMS = {
    (path.name.partition(".")[0], page): blocks
    for path in sorted(DATA.glob("*.programs.json"))
    for page, blocks in json.loads(path.read_text()).items()
}
DISTRIBUTED_PROGRAMS = [key for key in PROGRAMS if key[1] == "distributed.md"]
RECIPE_PREFIXES = ("with_", "train_with_trainer", "train_with_accelerate", "train_with_lightning")
"""Of the functions that train with a framework, and write to the directory that they get."""
CHANGED_NAMES = {"adamw_lr", "layers", "regrouped_for", "step_in_backward"}
"""The names and arguments that were changed on purpose. Each has its upgrade step."""
CHANGED_DEFAULTS = {
    ("schuss.orthogonalize", f"{keyword} KEYWORD_ONLY False"): f"{keyword} KEYWORD_ONLY None"
    for keyword in ("flatten", "transposed")
}
"""These now default to the weight's layout. CHANGELOG.md has the upgrade step."""
STEP_IN_BACKWARD_PROGRAMS = [
    key for key, blocks in PROGRAMS.items() if "step_in_backward" in "".join(blocks)
]


def upgrade_step_in_backward(block):
    """Apply the changelog's upgrade step to a block that calls `step_in_backward`."""
    if "step_in_backward" not in block:
        return block
    block = re.sub(r"(?m)^.*(step_in_backward\(optimizer\)|handle\.remove\(\)).*\n", "", block)
    block = re.sub(
        r"(?m)^    (\S.*)\.backward\(\).*$", r"    schuss.backward_and_step(optimizer, \1)", block
    )
    return re.sub(
        r"(?m)^    with handle\.paused\(\):.*\n((?:        .*\n)+)",
        lambda match: textwrap.indent(textwrap.dedent(match[1]), "    "),
        block,
    )


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    from accelerate.state import AcceleratorState

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("release", "page"),
    [
        pytest.param(*key, marks=[pytest.mark.slow] * (key[0] >= "release_4"))
        for key in PROGRAMS
        if key not in DISTRIBUTED_PROGRAMS
    ],
)
def test_the_programs_of_a_page_run(release, page, tmp_path):
    blocks = list(map(upgrade_step_in_backward, PROGRAMS[release, page]))
    namespace = execute_sources(blocks, page)
    for name in (name for name in namespace if name.startswith(RECIPE_PREFIXES)):
        directory = tmp_path / name
        directory.mkdir()
        namespace[name](str(directory))
        assert any(directory.iterdir())


@pytest.mark.parametrize(("release", "page"), STEP_IN_BACKWARD_PROGRAMS)
def test_a_program_that_calls_step_in_backward_fails_with_the_upgrade_step(release, page):
    with pytest.raises(ImportError, match=r"schuss\.backward_and_step\(optimizer, loss\)"):
        execute_sources(PROGRAMS[release, page], page)


@pytest.mark.parametrize(("release", "page"), DISTRIBUTED_PROGRAMS)
@run_on_ranks(2)
def test_the_programs_for_several_ranks_run(release, page, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        assert execute_sources(PROGRAMS[release, page], page)["resumed"].state


@pytest.mark.parametrize("path", sorted(DATA.glob("*.names.json")), ids=lambda path: path.name)
def test_documented_signatures_remain_compatible(path):
    signatures = releases.get_public_signatures()
    for name, released in json.loads(path.read_text()).items():
        if name.rpartition(".")[2] in CHANGED_NAMES:
            continue
        released, current = (
            [
                parameter
                for parameter in parameters
                if parameter.partition(" ")[0] not in CHANGED_NAMES
            ]
            for parameters in (released, signatures[name])
        )
        released = [CHANGED_DEFAULTS.get((name, parameter), parameter) for parameter in released]
        assert set(released) <= set(current), name
        positional = [parameter for parameter in released if "POSITIONAL" in parameter]
        assert current[: len(positional)] == positional, name
        required = [
            parameter for parameter in current if "_empty" in parameter and "VAR_" not in parameter
        ]
        assert set(required) <= set(released), name


@pytest.mark.parametrize("name", sorted(CHANGED_NAMES))
def test_each_change_is_in_the_changelog(name):
    assert name in (ROOT / "CHANGELOG.md").read_text("utf-8")
