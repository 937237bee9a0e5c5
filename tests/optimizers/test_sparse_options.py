"""A lazy rule rejects, by name, each option that needs the elements a sparse gradient omits."""

import pytest
import torch
from torch import nn

import schuss

from support.cases import assert_refused

DENSE_ONLY_OPTIONS = {
    "ema_decay": 0.9,
    "track_stats": True,
    "cautious": True,
    "max_weight_norm": 1.0,
    "adaptive_clip": 0.5,
    "spike_clip": 1.5,
}


@pytest.mark.parametrize(("key", "value"), DENSE_ONLY_OPTIONS.items())
@pytest.mark.parametrize("module_class", [nn.Embedding, nn.EmbeddingBag])
def test_constructor_names_the_option_given_a_module(module_class, key, value):
    module = module_class(30, 4, sparse=True)
    with pytest.raises(ValueError, match=f"cannot apply {key}={value}. Remove"):
        schuss.SparseAdam(module, max_grad_norm=1.0, **{key: value})
    with pytest.raises(ValueError, match=f"cannot apply {key}={value}. Remove"):
        schuss.SparseAdam(module.parameters(), model=module, **{key: value})


@pytest.mark.parametrize(("key", "value"), DENSE_ONLY_OPTIONS.items())
def test_first_step_names_the_option_given_only_parameters(key, value):
    embedding = nn.Embedding(30, 4, sparse=True)
    if key == "ema_decay":  # As an argument, the constructor rejects it.
        optimizer = schuss.SparseAdam([{"params": embedding.parameters(), key: value}])
    else:
        optimizer = schuss.SparseAdam(embedding.parameters(), **{key: value})
    embedding(torch.tensor([3])).sum().backward()
    assert_refused(optimizer, ValueError, f"cannot apply {key}={value}. Remove")


def test_constructor_rejects_an_ema_given_only_parameters():
    with pytest.raises(ValueError, match=r"cannot apply ema_decay=0\.9\. Remove"):
        schuss.SparseAdam(nn.Embedding(30, 4, sparse=True).parameters(), ema_decay=0.9)


@pytest.mark.parametrize("origin", ["group", "model", "checkpoint"])
def test_parameters_with_dense_gradients_can_have_an_ema(origin):
    layer = nn.Linear(4, 2)
    optimizer = schuss.SparseAdam([{"params": layer.parameters(), "ema_decay": 0.9}])
    if origin == "model":
        optimizer = schuss.SparseAdam(layer.parameters(), model=layer, ema_decay=0.9)
    if origin == "checkpoint":
        checkpoint = optimizer.state_dict()
        optimizer = schuss.SparseAdam(layer.parameters())
        optimizer.load_state_dict(checkpoint)
    layer(torch.ones(4)).sum().backward()
    optimizer.step()
    assert "ema" in optimizer.state[layer.weight]


def test_embedding_tied_to_a_linear_layer_accepts_an_ema():
    model = nn.Sequential(nn.Embedding(30, 4, sparse=True), nn.Linear(4, 30, bias=False))
    model[1].weight = model[0].weight
    optimizer = schuss.SparseAdam(model, ema_decay=0.9)
    model(torch.tensor([3])).sum().backward()
    optimizer.step()
    assert "ema" in optimizer.state[model[0].weight]


def test_only_the_group_of_the_sparse_embedding_is_checked():
    model = nn.Sequential(nn.Embedding(30, 4, sparse=True), nn.Linear(4, 2))
    optimizer = schuss.SparseAdam(model, overrides={"1.*": {"ema_decay": 0.9}})
    model(torch.tensor([3])).sum().backward()
    optimizer.step()
    assert ["ema" in optimizer.state[layer.weight] for layer in model] == [False, True]
