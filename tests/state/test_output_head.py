"""Under `state_dtype="int4"`, the output head gets int8 state by default."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard

import schuss

from support import world
from support.shards import distribute_like, gather_weights, get_mesh

INT4_HEAD = {"overrides": {"head.*": {"state_dtype": "int4"}}}
"""Gives the formats and the stored keys of release 3."""

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class LanguageModel(nn.Module):
    def __init__(self, width=65, vocabulary_size=64, is_tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.blocks = nn.Sequential(*(nn.Linear(width, 64, bias=False) for _ in range(2)))
        self.head = nn.Linear(width, vocabulary_size, bias=False)
        if is_tied:
            self.head.weight = self.embedding.weight


def build_optimizer(params, name="adamw", **options):
    return schuss.create(name, params, **{"lr": 0.01, "state_dtype": "int4"} | options)


def build_int4_head_optimizer(model, name="adamw"):
    """Return an optimizer with the default groups and int4 state throughout, as in release 3."""
    group = {"params": list(model.parameters()), "state_dtype": "int4"}
    return schuss.create(name, [group], model=model, lr=0.01, state_dtype="int4")


def take_steps(model, optimizer, seeds):
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        for param in model.parameters():
            param.grad = distribute_like(torch.randn(param.shape, generator=generator), param)
        optimizer.step()
    optimizer.zero_grad()


def get_int8_names(model, optimizer):
    """Return the names of the parameters whose first moment is stored in int8."""
    return {
        name for name, param in model.named_parameters() if "exp_avg_int8" in optimizer.state[param]
    }


def assert_weights_equal(model, other):
    torch.testing.assert_close(gather_weights(model), gather_weights(other), rtol=0, atol=0)


def save_distributed(model, optimizer, directory, is_flattened=False):
    options = StateDictOptions(flatten_optimizer_state_dict=is_flattened)
    model_state, optimizer_state = get_state_dict(model, optimizer, options=options)
    dcp.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=directory)


def load_distributed(model, optimizer, directory, is_flattened=False):
    options = StateDictOptions(flatten_optimizer_state_dict=is_flattened)
    model_state, optimizer_state = get_state_dict(model, optimizer, options=options)
    dcp.load({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=directory)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=model_state,
        optim_state_dict=optimizer_state,
        options=options,
    )


@pytest.mark.parametrize(("is_tied", "head"), [(False, "head.weight"), (True, "embedding.weight")])
def test_head_updates_equal_those_of_an_explicit_int8_group(is_tied, head):
    model = LanguageModel(is_tied=is_tied)
    expected_model = copy.deepcopy(model)
    optimizer = build_optimizer(model)
    take_steps(model, optimizer, range(3))
    expected_optimizer = build_optimizer(expected_model, overrides={head: {"state_dtype": "int8"}})
    take_steps(expected_model, expected_optimizer, range(3))
    assert get_int8_names(model, optimizer) == {head}
    assert_weights_equal(model, expected_model)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda model: build_optimizer(model, "muon"), {"head.weight"}),
        (lambda model: build_optimizer(list(model.parameters()), model=model), {"head.weight"}),
        (lambda model: build_optimizer(model, **INT4_HEAD), set()),
        (build_int4_head_optimizer, set()),
        (lambda model: build_optimizer(model.parameters()), set()),
    ],
    ids=["muon", "model argument", "override", "explicit group", "bare parameters"],
)
def test_head_gets_int8_state_given_the_module_and_no_explicit_state_dtype(build, expected):
    model = LanguageModel()
    optimizer = build(model)
    take_steps(model, optimizer, [0])
    assert get_int8_names(model, optimizer) == expected


def test_copy_of_the_optimizer_keeps_the_int8_head():
    model = LanguageModel()
    optimizer = build_optimizer(model)
    take_steps(model, optimizer, [0])
    copied_model, copied_optimizer = copy.deepcopy((model, optimizer))
    take_steps(model, optimizer, [1])
    take_steps(copied_model, copied_optimizer, [1])
    assert_weights_equal(copied_model, model)


@pytest.mark.parametrize("container", ["state_dict", "distributed", "flattened"])
@pytest.mark.parametrize("build_saved", [build_optimizer, build_int4_head_optimizer])
@pytest.mark.parametrize("name", ["adamw", "radam"])
def test_checkpoint_resumes_exactly_in_the_saved_format(name, build_saved, container, tmp_path):
    model = LanguageModel()
    optimizer = build_saved(model, name)
    take_steps(model, optimizer, range(2))
    resumed_model = copy.deepcopy(model)
    resumed_optimizer = build_optimizer(resumed_model, name)
    if container == "state_dict":
        resumed_optimizer.load_state_dict(optimizer.state_dict())
    else:
        save_distributed(model, optimizer, tmp_path, container == "flattened")
        load_distributed(resumed_model, resumed_optimizer, tmp_path, container == "flattened")
    take_steps(model, optimizer, range(2, 4))
    take_steps(resumed_model, resumed_optimizer, range(2, 4))
    assert get_int8_names(resumed_model, resumed_optimizer) == get_int8_names(model, optimizer)
    assert_weights_equal(resumed_model, model)


def test_int8_head_state_converts_exactly_to_float32():
    model = LanguageModel()
    optimizer = build_optimizer(model)
    take_steps(model, optimizer, range(2))
    float_optimizer = build_optimizer(model, state_dtype="float32")
    float_optimizer.load_state_dict(optimizer.state_dict())
    head = model.head.weight
    expected = optimizer.get_state(head)
    torch.testing.assert_close(float_optimizer.get_state(head), expected, rtol=0, atol=0)


def test_distributed_checkpoint_of_an_int8_head_is_rejected_by_an_int4_head(tmp_path):
    model = LanguageModel()
    optimizer = build_optimizer(model)
    take_steps(model, optimizer, [0])
    save_distributed(model, optimizer, tmp_path)
    with pytest.raises(ValueError, match=r"'head\.weight'.*was saved in int8"):
        load_distributed(model, build_int4_head_optimizer(model), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("has_int8_head", [True, False])
@world.run_on_ranks(2)
def test_sharded_head_resumes_exactly_with_an_empty_shard(has_int8_head, tmp_path):
    model, resumed_model = (
        fully_shard(LanguageModel(width=4096, vocabulary_size=1), mesh=get_mesh(2))
        for _ in range(2)
    )
    optimizer = build_optimizer(model) if has_int8_head else build_int4_head_optimizer(model)
    take_steps(model, optimizer, range(2))
    save_distributed(model, optimizer, tmp_path)
    dist.barrier()
    resumed_optimizer = build_optimizer(resumed_model)
    load_distributed(resumed_model, resumed_optimizer, tmp_path)
    take_steps(model, optimizer, [2])
    take_steps(resumed_model, resumed_optimizer, [2])
    expected_names = {"head.weight"} if has_int8_head else set()
    assert get_int8_names(resumed_model, resumed_optimizer) == expected_names
    assert_weights_equal(resumed_model, model)


@pytest.mark.slow
def test_llama_8b_needs_at_most_4_2_bytes_a_parameter():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16()
    optimizer = build_optimizer(model, grad_dtype="int8")
    byte_count = 0
    for param in model.parameters():
        optimizer.set_state(param)
        state_bytes = sum(tensor.nbytes for tensor in optimizer.state[param].values())
        # A matrix's gradient has one byte an element, and a float32 scale for each 128.
        gradient_bytes = param.numel() * (1 + 4 / 128) if param.ndim == 2 else param.nbytes
        byte_count += param.nbytes + state_bytes + gradient_bytes
    parameter_count = sum(param.numel() for param in model.parameters())
    assert round(parameter_count / 1e9, 2) == 8.03
    assert get_int8_names(model, optimizer) == {"lm_head.weight"}
    assert byte_count / parameter_count <= 4.2
