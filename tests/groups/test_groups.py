"""Weight decay exemptions, patterns and overrides."""

import io
import pickle
from collections import UserDict, UserList

import pytest
import torch
from torch import nn

from schuss.groups import clean_name, param_groups, split_module


class Standardizer(nn.Module):
    """A norm whose class name does not end in "Norm"."""

    def __init__(self):
        super().__init__()
        self.g = nn.Parameter(torch.ones(1, 4, 1, 1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls_token = nn.Parameter(torch.ones(1, 1, 4))
        self.register_tokens = nn.Parameter(torch.ones(1, 3, 4))
        self.pos_embed = nn.Parameter(torch.ones(1, 5, 4))
        self.temperature = nn.Parameter(torch.tensor(1.0))
        self.gamma = nn.Parameter(torch.ones(3, 4))
        self.mixing = nn.Parameter(torch.ones(4, 4))
        self.embed_tokens = nn.Embedding(9, 4)
        self.embed_positions = nn.Embedding(5, 4)
        self.body = nn.Sequential(nn.Linear(4, 4), Standardizer(), nn.LayerNorm((3, 4)))
        self.pos_mlp = nn.Linear(4, 4, bias=False)
        self.head = nn.Linear(4, 1)


DECAYED = {"mixing", "embed_tokens.weight", "body.0.weight", "pos_mlp.weight", "head.weight"}


def find_decayed_names(model, **options):
    """Return the names of the parameters that shrink in a step with zero gradients."""
    optimizer = torch.optim.SGD(param_groups(model, lr=1.0, weight_decay=0.5, **options))
    for param in model.parameters():
        param.detach().fill_(1)
        param.grad = torch.zeros_like(param)
    optimizer.step()
    return {
        clean_name(name) for name, param in model.named_parameters() if param.detach().mean() < 1
    }


def get_groups_by_name(model, **options):
    group_by_param = {
        param: group
        for group in param_groups(model, 0.1, 0.05, **options)
        for param in group["params"]
    }
    return {name: group_by_param[param] for name, param in model.named_parameters()}


def build_mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))


def test_only_weight_matrices_decay():
    assert find_decayed_names(Model()) == DECAYED


@pytest.mark.parametrize("patterns", ["head.*", ["head.*"], iter(["head.weight"])])
def test_no_decay_adds_to_the_default(patterns):
    assert find_decayed_names(nn.DataParallel(Model()), no_decay=patterns) == DECAYED - {
        "head.weight"
    }


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile, nn.Sequential])
def test_no_weight_decay_method_exempts_parameters(wrap):
    class Declaring(Model):
        def no_weight_decay(self):
            return {"mixing", "body", "embed_tok*", "dist_token"}

    actual = {name.removeprefix("0.") for name in find_decayed_names(wrap(Declaring()))}
    assert actual == {"pos_mlp.weight", "head.weight"}


@pytest.mark.parametrize(("flag", "exempt"), [(True, {"mixing"}), (False, set())])
def test_no_weight_decay_attribute_exempts_parameter(flag, exempt):
    model = Model()
    model.mixing._no_weight_decay = flag
    assert find_decayed_names(model) == DECAYED - exempt


@pytest.mark.parametrize("option", ["layer_decay", "layers", "no_decay", "overrides"])
@pytest.mark.parametrize("other_options", [{}, {"layer_decay": 0.5}])
def test_none_selects_default(option, other_options):
    model = build_mlp()
    other_options = {key: value for key, value in other_options.items() if key != option}
    assert split_module(model, **other_options, **{option: None}) == split_module(
        model, **other_options
    )


def test_config_containers_become_builtin_types():
    overrides = UserDict({"2.*": UserDict(betas=UserList([0.5, 0.6]))})
    groups = param_groups(
        build_mlp(), 0.1, 0.05, no_decay=UserList(["0.*", "1.*"]), overrides=overrides
    )
    file = io.BytesIO()
    torch.save(torch.optim.AdamW(groups).state_dict(), file)
    file.seek(0)
    saved = torch.load(file, weights_only=True)["param_groups"]
    assert [(group["name"], group["betas"]) for group in saved] == [
        ("no_decay", (0.9, 0.999)),
        ("decay[2.*]", [0.5, 0.6]),
        ("no_decay[2.*]", [0.5, 0.6]),
    ]


def test_tied_and_frozen_parameters_are_in_exactly_one_group():
    model = Model()
    model.pos_mlp.weight = model.body[0].weight
    model.embed_tokens.requires_grad_(False)
    grouped = [param for group in param_groups(model, 0.1) for param in group["params"]]
    assert sorted(map(id, grouped)) == sorted(map(id, model.parameters()))


def test_tied_weight_matches_either_name():
    model = Model()
    model.pos_mlp.weight = model.body[0].weight
    assert "body.0.weight" not in find_decayed_names(model, no_decay="pos_mlp.weight")


def test_first_group_has_base_lr():
    groups = param_groups(build_mlp(), 0.1, layer_decay=0.5, overrides={"2.weight": {"lr": 7.0}})
    assert [(group["name"], group["lr"]) for group in groups] == [
        ("layer_2_no_decay", 0.1),
        ("layer_2_decay[2.weight]", 7.0),
        ("layer_1_decay", 0.05),
        ("layer_1_no_decay", 0.05),
        ("layer_0_decay", 0.025),
        ("layer_0_no_decay", 0.025),
    ]
    assert not any({"lr_mult", "lr_scale"} & group.keys() for group in groups)


def test_later_overrides_take_precedence_and_layer_decay_applies():
    overrides = {"*": {"lr": 1.0, "momentum": 0.5}, "0.*": {"lr": 2.0}, "1.*": {"lr_mult": 3}}
    groups = get_groups_by_name(build_mlp(), layer_decay=0.5, overrides=overrides)
    assert [groups[f"{i}.weight"]["lr"] for i in range(3)] == [0.5, 1.5, 1.0]
    assert {group["momentum"] for group in groups.values()} == {0.5}


def test_override_can_decay_bias():
    groups = get_groups_by_name(build_mlp(), overrides={"0.bias": {"weight_decay": 0.3}})
    assert [groups[f"{i}.bias"]["weight_decay"] for i in range(2)] == [0.3, 0.0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"no_decay": "haed.weight"}, ValueError, "'haed.weight' matches no.*'head.weight'"),
        ({"no_decay": ["head.*", "head"]}, ValueError, r"did you mean 'head\.\*'"),
        ({"no_decay": "module.head.*"}, ValueError, r"did you mean 'head\.\*'"),
        ({"no_decay": "HEAD.*"}, ValueError, "matches no parameter"),
        ({"no_decay": "[" * 1000}, ValueError, "matches no parameter"),
        ({"no_decay": "[" * 20_000}, ValueError, "no_decay.*20000 characters.*limit is 1000"),
        ({"overrides": {"[" * 20_000: {}}}, ValueError, "overrides.*limit is 1000"),
        ({"no_decay": [3]}, TypeError, "glob patterns"),
        ({"no_decay": 3}, TypeError, "glob patterns"),
        ({"overrides": {"nope": {"lr": 1}}}, ValueError, "overrides pattern 'nope'"),
        ({"overrides": {"head.*": 0.1}}, TypeError, "option: value"),
        ({"overrides": [("head.*", {})]}, TypeError, "option: value"),
        ({"overrides": {"head.*": {"params": []}}}, ValueError, "cannot set 'params'"),
        ({"overrides": {"*": {"weight_deacy": 0}}}, ValueError, "did you mean 'weight_decay'"),
        ({"overrides": {"*": {"lr": -1}}}, ValueError, "lr in overrides"),
        ({"layer_decay": 0.9, "layers": "atuo"}, ValueError, "'auto' or a function.*'atuo'"),
        ({"layers": len}, ValueError, "without layer_decay"),
        ({"layer_decay": 0}, ValueError, "above 0 and at most 1"),
        ({"layer_decay": 1.5}, ValueError, "above 0 and at most 1"),
        ({"layer_decay": float("nan")}, ValueError, "layer_decay must be finite"),
        ({"lr": "1e-3"}, TypeError, r"float\('1e-3'\).*YAML"),
        ({"weight_decay": -0.1}, ValueError, "weight_decay"),
    ],
)
def test_invalid_option_raises(options, error, message):
    with pytest.raises(error, match=message):
        param_groups(Model(), **{"lr": 0.1, **options})


def test_split_module_requires_module_with_parameters():
    with pytest.raises(TypeError, match="the model itself"):
        split_module(Model().parameters())
    with pytest.raises(ValueError, match="ReLU has no parameters"):
        split_module(nn.ReLU())


def test_lazy_modules_can_be_grouped_before_first_forward():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(2))
    before = split_module(model, layer_decay=0.5)
    model(torch.ones(2, 3))
    after = split_module(model, layer_decay=0.5)
    assert [[name for name, _ in group.named_params] for group in before] == [
        [name for name, _ in group.named_params] for group in after
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("module._orig_mod.module.fc.weight", "fc.weight"),
        ("h.0._fsdp_wrapped_module._checkpoint_wrapped_module.fc.bias", "h.0.fc.bias"),
        ("base_model.model.q.base_layer.weight", "q.weight"),
        ("block.module.fc.weight", "block.module.fc.weight"),
        ("net.base_layer.0.weight", "net.base_layer.0.weight"),
        ("module_a.weight", "module_a.weight"),
    ],
)
def test_clean_name_strips_wrappers(name, expected):
    assert clean_name(name) == expected


def test_submodule_named_module_keeps_distinct_names():
    model = nn.Linear(4, 4)
    model.module = nn.Linear(4, 4)
    decay, _ = split_module(model)
    assert [name for name, _ in decay.named_params] == ["weight", "module.weight"]


def test_overlong_no_weight_decay_pattern_raises():
    model = Model()
    model.no_weight_decay = ["[" * 20_000]
    with pytest.raises(ValueError, match=r"no_weight_decay.*limit is 1000"):
        split_module(model)


def test_param_groups_pickle_as_plain_dicts():
    optimizer = torch.optim.SGD(param_groups(build_mlp(), 0.1, layer_decay=0.5))
    assert b"schuss" not in pickle.dumps(optimizer)
    restored_groups = pickle.loads(pickle.dumps(optimizer)).param_groups
    assert [group["lr"] for group in restored_groups[::2]] == [0.1, 0.05, 0.025]
