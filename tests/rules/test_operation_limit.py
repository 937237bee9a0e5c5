"""A rule with too many operations fails during tracing, with an error that states the limit."""

import pytest
import torch

import schuss

from support.cases import assert_all_close, assert_refused, make_optimizer_class, make_weights


@pytest.mark.parametrize(
    "operation",
    [
        pytest.param(lambda x, g: x + g, id="fused"),
        pytest.param(lambda x, g: g / x, id="division"),
        pytest.param(lambda x, g: g * 2, id="common subexpression"),
        pytest.param(lambda x, g: schuss.total(g), id="total"),
        pytest.param(lambda x, g: schuss.call(torch.neg, x, like=g), id="call"),
    ],
)
def test_tracing_stops_at_the_operation_limit(operation):
    def rule(w, g, *, lr):
        x = g
        for iteration in range(5_000_000):
            assert iteration <= 20_000
            x = operation(x, g)
        return schuss.Update(lr * x)

    (param,) = make_weights((5,))
    param.grad = torch.ones(5)
    optimizer = make_optimizer_class(rule)([param])
    assert_refused(optimizer, TypeError, "limit of 20,000 primitive operations.*schuss.call")


def test_loop_inside_schuss_call_does_not_count_towards_the_limit():
    def accumulate(g):
        return sum(g for _ in range(2**15))

    def rule(w, g, *, lr):
        return schuss.Update(lr * schuss.call(accumulate, g, like=g))

    param = torch.zeros(5, requires_grad=True)
    param.grad = torch.ones(5)
    make_optimizer_class(rule, lr=2.0**-15)([param]).step()
    assert_all_close([param], [-torch.ones(5)])
