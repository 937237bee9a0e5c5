"""optimizer.report(), and a module as `params`."""

import pytest
import torch
from torch import nn

import schuss

from support.cases import run_steps


def get_totals_line(report):
    group_table, _ = str(report).split("\n\n")
    return group_table.splitlines()[-1]


def test_report_counts_tensors_elements_and_state_bytes():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 3))
    optimizer = schuss.AdamW(
        model,
        lr=0.1,
        weight_decay=0.2,
        overrides={"1.weight": {"lr_mult": 0.5}},
        state_dtype="int8",
    )
    assert "not run yet" in str(optimizer.report())
    run_steps(optimizer, steps=1)
    rows = {row.elements: row for row in optimizer.report().rows}
    assert {
        element_count: (row.tensors, row.lr, row.weight_decay, row.state_bytes, row.backend)
        for element_count, row in rows.items()
    } == {
        4096: (1, 0.1, 0.2, 2 * (4096 + 64 * 4) + 4, "llvm"),
        192: (1, 0.05, 0.2, 2 * 192 * 4 + 4, "llvm"),
        67: (2, 0.1, 0.0, 2 * 67 * 4 + 8, "llvm"),
    }
    assert get_totals_line(optimizer.report()).split() == ["total", "4", "4,355", "10,792"]


def test_the_report_gives_the_reason_for_a_slower_backend_and_escapes_html():
    optimizer = schuss.SGD(
        [{"params": [torch.ones(3, requires_grad=True)], "name": "<b>"}], backend="torch"
    )
    run_steps(optimizer, steps=1)
    assert "torch (backend='torch' was asked for)" in str(optimizer.report())
    assert ">&lt;b&gt;</td>" in optimizer.report()._repr_html_()


def test_frozen_weights_are_not_counted_as_trained():
    model = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 3))
    report = schuss.AdamW(model).report()
    assert [(row.tensors, row.elements, row.frozen) for row in report.rows] == [
        (1, 192, 4096),
        (1, 3, 64),
    ]
    assert get_totals_line(report).split() == ["total", "2", "195", "4,160", f"{195 * 8 + 8:,}"]


def test_no_decay_groups_have_no_penalty_and_no_trust_ratio():
    model = nn.Linear(3, 2)
    optimizer = schuss.LAMB(model, weight_decay=0.1, l1=0.2, l2=0.3)
    actual = {
        group["param_names"][0]: [group[key] for key in ("weight_decay", "l1", "l2", "trust_ratio")]
        for group in optimizer.param_groups
    }
    assert actual == {"weight": [0.1, 0.2, 0.3, True], "bias": [0, 0, 0, False]}


def test_an_unknown_override_is_an_error():
    with pytest.raises(ValueError, match="did you mean 'weight_decay'"):
        schuss.Lion(nn.Linear(3, 2), overrides={"*": {"weight_deacy": 0}})


def test_parameter_list_is_treated_as_a_list_as_in_torch():
    optimizer = schuss.AdamW(nn.ParameterList([torch.ones(3), torch.ones(2, 2)]), weight_decay=0.1)
    assert [(len(group["params"]), group["weight_decay"]) for group in optimizer.param_groups] == [
        (2, 0.1)
    ]
