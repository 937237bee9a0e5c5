"""User code may be annotated with names that are imported only under `TYPE_CHECKING`."""

from typing import TYPE_CHECKING

import pytest
import torch

import schuss
from schuss.optimizers import OPTIMIZERS_BY_NAME

from support.cases import (
    assert_all_close,
    assert_identical,
    clone_weights,
    make_optimizer_class,
    make_weights,
    run_steps,
    take_snapshot,
)

if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch import Size, Tensor


class AnnotatedLion(schuss.Lion):
    def __init__(self, params: Iterable[Tensor], lr: float = 0.1, **options) -> None:
        super().__init__(params, lr=lr, **options)


def get_state_shape(shape: Size, factored: bool) -> Size:
    return (shape[0], 1) if factored else shape


def annotated_rule(w: Tensor, g: Tensor, row_sum: Tensor, *, lr: Tensor, maximize_rows: bool):
    row_sum = row_sum + g.sum(1, keepdim=True)
    return schuss.Update(-lr * row_sum if maximize_rows else lr * row_sum, row_sum=row_sum)


def test_annotated_subclass_resumes_from_a_state_dict():
    params = make_weights()
    reference = schuss.Lion(params, lr=0.1)
    run_steps(reference)
    resumed = AnnotatedLion(clone_weights(params))
    resumed.load_state_dict(reference.state_dict())
    run_steps(reference, resumed)
    assert_identical(take_snapshot(resumed), take_snapshot(reference))


def test_annotated_subclass_can_be_the_algorithm_of_a_group(monkeypatch):
    monkeypatch.setitem(OPTIMIZERS_BY_NAME, "annotatedlion", AnnotatedLion)
    param = torch.zeros(3, requires_grad=True)
    param.grad = torch.tensor([-2.0, 3.0, 4.0])
    schuss.SGD([{"params": [param], "algorithm": "annotatedlion"}], lr=0.5).step()
    assert param.tolist() == [0.5, -0.5, -0.5]


def test_annotated_rule_and_state_function_are_declared_with_their_bool_annotations():
    states = {"row_sum": schuss.State(shape=get_state_shape)}
    optimizer_class = make_optimizer_class(
        annotated_rule, states, factored=True, maximize_rows=False
    )
    param = torch.zeros(2, 3, requires_grad=True)
    param.grad = torch.ones(2, 3)
    optimizer_class([param]).step()
    assert_all_close([param], [torch.full((2, 3), -0.3)])
    with pytest.raises(TypeError, match="maximize_rows must be True or False"):
        optimizer_class([param], maximize_rows=0.5)
