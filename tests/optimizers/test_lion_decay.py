"""Lion's `decoupled_weight_decay` is a fraction of the weight, so it must be below 1."""

import pytest
import torch

import schuss


@pytest.mark.parametrize("decay", [1, 3.0])
def test_decay_that_would_erase_the_weights_is_rejected(decay):
    with pytest.raises(ValueError, match=f"erase the weights.*weight_decay={decay * 1e-4:g}"):
        schuss.Lion([torch.ones(2)], weight_decay=decay, decoupled_weight_decay=True)
    optimizer = schuss.Lion([torch.ones(2)], decoupled_weight_decay=True)
    with pytest.raises(ValueError, match="erase the weights"):
        optimizer.add_param_group({"params": [torch.ones(2)], "weight_decay": decay})


def test_excessive_decay_set_later_is_rejected_before_the_step():
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.zeros(2)
    optimizer = schuss.Lion([weight], weight_decay=0.5, decoupled_weight_decay=True)
    optimizer.step()
    optimizer.param_groups[0]["weight_decay"] = 1.0
    with pytest.raises(ValueError, match="erase the weights"):
        optimizer.step()
    assert weight.tolist() == [0.5, 0.5]


def test_decay_above_one_is_accepted_without_decoupling():
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.zeros(2)
    schuss.Lion([weight], lr=0.01, weight_decay=10.0).step()
    assert weight.tolist() == pytest.approx([0.9, 0.9])
