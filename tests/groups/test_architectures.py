"""Roles, weight decay and matrix layouts in recent architectures."""

import copy

import pytest
import timm.optim
import torch
import transformers
from torch import nn

import schuss
import schuss.integrations.timm
from schuss.groups import find_routers, infer_roles

from support.cases import assert_all_close, assert_identical
from support.resuming import save_and_load

SMALL_CONFIG = dict(vocab_size=32, pad_token_id=0, hidden_size=16, num_hidden_layers=2)


class Orthogonal(schuss.MatrixOptimizer):
    @staticmethod
    def rule(w, g, *, lr):
        return schuss.Update(lr * schuss.orthogonalize(g, scale="original"))

    def __init__(self, params, lr=1e-3, **options):
        super().__init__(params, dict(lr=lr), **options)


def build_model(name, **config):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**config))


def wrap_in_model(layer):
    """Return a module in which `layer` is the only hidden layer."""
    return nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 4)).double()


def get_group(optimizer, param):
    (group,) = (g for g in optimizer.param_groups if any(p is param for p in g["params"]))
    return group


def step_on_equal_gradients(*pairs):
    """Give the models of the (model, optimizer) `pairs` the same random gradients, and step."""
    for params in zip(*(model.parameters() for model, _ in pairs), strict=True):
        gradient = torch.randn_like(params[0])
        for param in params:
            param.grad = gradient.clone()
    for _, optimizer in pairs:
        optimizer.step()


@pytest.mark.parametrize(
    ("layer", "role"),
    [
        (nn.Conv1d(6, 6, 4, groups=6), "vector"),
        (nn.Conv2d(6, 12, 3, groups=6), "vector"),
        (nn.ConvTranspose1d(6, 6, 4, groups=6), "vector"),
        (nn.Conv1d(1, 1, 5), "vector"),
        (nn.Conv1d(6, 6, 4, groups=2), "hidden"),
        (nn.Conv1d(1, 6, 4), "hidden"),
    ],
    ids=str,
)
def test_only_a_convolution_that_mixes_channels_or_taps_is_hidden(layer, role):
    assert infer_roles(wrap_in_model(layer))[layer.weight] == role


def test_mamba_filters_follow_adamw_and_its_decay_rates_get_no_weight_decay():
    model = build_model("MambaForCausalLM", **SMALL_CONFIG).double()
    reference_model = copy.deepcopy(model)
    mixer = model.backbone.layers[1].mixer
    reference_mixer = reference_model.backbone.layers[1].mixer
    groups = [
        {"params": [reference_mixer.conv1d.weight], "weight_decay": 0.5},
        {"params": [reference_mixer.A_log], "weight_decay": 0.0},
    ]
    step_on_equal_gradients(
        (model, schuss.Muon(model, adamw_lr=0.1, weight_decay=0.5)),
        (reference_model, torch.optim.AdamW(groups, lr=0.1, betas=(0.9, 0.95))),
    )
    assert_all_close(
        [mixer.conv1d.weight, mixer.A_log], [reference_mixer.conv1d.weight, reference_mixer.A_log]
    )


def test_checkpoint_keeps_a_depthwise_filter_on_the_rule_that_it_was_saved_with():
    model = nn.Sequential(*wrap_in_model(nn.Conv1d(6, 6, 4, groups=6)), nn.Linear(4, 4).double())
    optimizer = schuss.Muon(model, overrides={"1.weight": {"adamw": False}})
    step_on_equal_gradients((model, optimizer))
    resumed = schuss.Muon(resumed_model := copy.deepcopy(model))
    assert get_group(resumed, resumed_model[1].weight)["adamw"]
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    step_on_equal_gradients((model, optimizer), (resumed_model, resumed))
    assert_identical(resumed_model.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        ("MixtralForCausalLM", "mlp.gate.weight"),
        ("GptOssForCausalLM", "mlp.router.weight"),
        ("Qwen2MoeForCausalLM", "mlp.gate.weight"),  # Also has a `shared_expert_gate`.
        ("JetMoeForCausalLM", "router.layer.weight"),
    ],
)
def test_routers_are_found_and_are_hidden_matrices(name, suffix):
    with torch.device("meta"):
        model = build_model(name, num_hidden_layers=2)
    routers = {param for key, param in model.named_parameters() if key.endswith(suffix)}
    roles = infer_roles(model)
    assert find_routers(model) == routers
    assert {roles[router] for router in routers} == {"hidden"}


@pytest.mark.parametrize(
    ("name", "config"),
    [("LongcatFlashForCausalLM", {"num_layers": 2}), ("Phi4MultimodalForCausalLM", {})],
)
def test_every_linear_weight_in_a_block_is_hidden(name, config):
    with torch.device("meta"):
        model = build_model(name, **config)
    roles = infer_roles(model)
    assert {
        roles[param]
        for key, param in model.named_parameters()
        if ".layers." in key and param.ndim >= 2
    } == {"hidden"}


@pytest.mark.parametrize(
    "layer", [nn.Conv1d(4, 24, 3), transformers.Conv1D(24, 4)], ids=["Conv1d", "transposed"]
)
def test_custom_matrix_rule_gets_the_layout_of_the_weight(layer):
    model = wrap_in_model(layer)
    weight = model[1].weight
    initial = weight.detach().clone()
    step_on_equal_gradients((model, Orthogonal(model, lr=1.0)))
    is_conv = weight.ndim == 3
    matrix = weight.grad.flatten(1) if is_conv else weight.grad.T
    expected = schuss.orthogonalize(matrix) * (len(matrix) / matrix.shape[1]) ** 0.5
    assert_all_close([initial - weight], [expected.view_as(weight) if is_conv else expected.T])


def test_checkpoint_without_layout_keys_keeps_the_layout_that_it_was_saved_with():
    class WithoutLayout(Orthogonal):
        uses_weight_layout = False

    model = wrap_in_model(nn.Conv1d(4, 24, 3))
    step_on_equal_gradients((model, optimizer := WithoutLayout(model)))
    resumed = Orthogonal(resumed_model := copy.deepcopy(model))
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    step_on_equal_gradients((model, optimizer), (resumed_model, resumed))
    assert_identical(resumed_model.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("error:schuss")
@pytest.mark.parametrize("layer_decay", [None, 0.5])
@pytest.mark.parametrize("has_model", [False, True])
def test_timm_muon_gives_adamw_the_tokens_and_the_fallback_list(has_model, layer_decay):
    schuss.integrations.timm.register()
    model = timm.create_model("test_vit", depth=2, num_classes=3)
    optimizer = timm.optim.create_optimizer_v2(
        model,
        "schuss.muon",
        lr=0.08,
        weight_decay=0.1,
        layer_decay=layer_decay,
        fallback_list=["*.fc1.*"],
        **{"model": model} if has_model else {},
    )
    rules = {
        name: "AdamW" if get_group(optimizer, param)["adamw"] else "Muon"
        for name, param in model.named_parameters()
    }
    assert rules["blocks.0.attn.qkv.weight"] == rules["blocks.1.mlp.fc2.weight"] == "Muon"
    assert rules["pos_embed"] == rules["cls_token"] == rules["norm.weight"] == "AdamW"
    assert rules["blocks.1.mlp.fc1.weight"] == "AdamW"
    assert rules["head.weight"] == ("AdamW" if has_model else "Muon")

    fallback = model.blocks[1].mlp.fc1.weight
    reference = fallback.detach().clone()
    fallback.grad = reference.grad = torch.randn_like(fallback)
    optimizer.step()
    lr = 0.01 * (layer_decay or 1)
    torch.optim.AdamW([reference], lr=lr, betas=(0.9, 0.95), weight_decay=0.1).step()
    torch.testing.assert_close(fallback.detach(), reference)


def test_report_names_the_rule_of_routers_and_unsplit_projections():
    with torch.device("meta"):
        model = build_model("GptOssForCausalLM", num_hidden_layers=2)
    with pytest.warns(UserWarning, match="no fused projection with a known layout"):
        text = str(schuss.Muon(model, split="auto").report())
    assert "Routers (model.layers.0.mlp.router.weight and 1 more) use Muon" in text
    assert "(model.layers.0.mlp.experts.gate_up_proj and 1 more) are not split by Muon" in text
    overrides = {"*.router.weight": {"adamw": True}}
    assert "1 more) use AdamW" in schuss.Muon(model, overrides=overrides).report()._repr_html_()
    assert not schuss.AdamW(model).report().notes
