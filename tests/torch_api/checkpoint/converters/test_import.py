"""A run that another library started continues with the same updates, or the load is refused."""

import copy
import sys
from types import SimpleNamespace

import pytest
import torch

import schuss

from support.cases import (
    assert_all_close,
    assert_identical,
    assert_refused,
    get_params,
    make_weights,
    run_steps,
    set_train_mode,
)
from support.peers import (
    BETAS,
    DECAY,
    NO_TRITON,
    PO,
    SHAPES,
    SUPPORTED_PEERS,
    Peer,
    assert_same_updates,
    build_trained_peer,
    make_network,
    save_and_load,
)

TIMM_LION = Peer("timm.optim.Lion", "Lion", BETAS)
TORCH_ADAMW = Peer("torch.optim.AdamW", "AdamW", BETAS)


def assert_checkpoint_refused(target, checkpoint, match):
    assert_refused(target, ValueError, match, lambda: target.load_state_dict(checkpoint))


def assert_optimizer_refused(target, source, match):
    assert_refused(target, ValueError, match, lambda: target.load_from(source))


@pytest.mark.parametrize("peer", SUPPORTED_PEERS, ids=str)
def test_checkpoint_continues_as_in_its_library(peer):
    source = build_trained_peer(peer)
    params = get_params(source)
    checkpoint = save_and_load(source.state_dict())
    checkpoint_before = repr(checkpoint)
    target = peer.build_schuss_optimizer(
        [{"params": group["params"]} for group in source.param_groups]
    )
    target.load_state_dict(checkpoint)
    assert repr(checkpoint) == checkpoint_before
    target.load_state_dict(save_and_load(target.state_dict()))
    assert_same_updates(target, source, params, peer.tolerance)


@pytest.mark.parametrize("peer", SUPPORTED_PEERS, ids=str)
def test_load_from_matches_parameters_in_any_order(peer):
    source = build_trained_peer(peer)
    params = get_params(source)
    target = peer.build_schuss_optimizer(params[::-1], live=True)
    target.load_from(source)
    assert_same_updates(target, source, params, peer.tolerance)


@pytest.mark.parametrize(
    ("peer", "reason"),
    [
        (Peer("bitsandbytes.optim.LAMB8bit", "LAMB"), "alpha=0.0 is not a known setting"),
        (Peer("bitsandbytes.optim.LAMB8bit", "AdamW"), "unorm_vec"),
        (Peer("bitsandbytes.optim.RMSprop8bit", "Lion"), "of the algorithm RMSprop"),
        (Peer("timm.optim.Lion", "Lion", DECAY | dict(corrected_weight_decay=True)), "corrected"),
        (Peer("timm.optim.SGDW", "SGD", DECAY), "weight_decay=0.2"),
        (Peer("timm.optim.RMSpropTF", "RMSprop"), "not a known setting"),
        (Peer("timm.optim.NAdamW", "AdamW"), "not a known setting"),
        (Peer("timm.optim.AdamP", "AdamW"), "not a known setting"),
        (Peer("timm.optim.Lamb", "LAMB", dict(caution=True)), "caution=True"),
        (Peer("timm.optim.Muon", "Muon", dict(nesterov=True)), "NAdamW"),
        (Peer("timm.optim.Muon", "Muon", dict(algo="adamuon")), "adamuon"),
        (Peer("schedulefree.RAdamScheduleFree", "ScheduleFreeAdamW"), "silent_sgd_phase"),
        (Peer("prodigyopt.Prodigy", "Prodigy", dict(slice_p=3)), "slice_p=3"),
        (Peer(f"{PO}.AdEMAMix", "AdEMAMix", DECAY), "weight_decouple=False"),
        (Peer(f"{PO}.AdaDelta", "Adadelta", DECAY | dict(weight_decouple=True)), "decouple=True"),
        (Peer(f"{PO}.Lion", "Lion", DECAY | dict(fixed_decay=True)), "fixed_decay=True"),
        (Peer(f"{PO}.Lamb", "LAMB"), "not a known setting"),
        (Peer(f"{PO}.Prodigy", "Prodigy"), "not a known setting"),
        (Peer("optimi.SGD", "SGD", NO_TRITON | dict(momentum=0.8, dampening=True)), "dampening"),
        (Peer("transformers.Adafactor", "Adafactor", dict(lr=None)), "not a known setting"),
    ],
    ids=str,
)
def test_unsupported_optimizer_is_refused_with_the_reason(peer, reason):
    source = build_trained_peer(peer)
    target = set_train_mode(peer.build_schuss_optimizer(get_params(source)))
    run_steps(target, steps=1)
    assert_checkpoint_refused(target, source.state_dict(), reason)
    assert_optimizer_refused(target, source, f"{reason}|not among the classes")


@pytest.mark.parametrize(
    "peer",
    [
        Peer("timm.optim.RAdamLegacy", "RAdam"),
        Peer("schedulefree.AdamWScheduleFreePaper", "ScheduleFreeAdamW"),
        Peer("lion_pytorch.cautious_lion.Lion", "Lion"),
        Peer("torch.optim.AdamW", "StableAdamW"),
    ],
    ids=str,
)
def test_load_from_refuses_a_class_with_a_similar_name(peer):
    source = build_trained_peer(peer)
    assert_optimizer_refused(
        peer.build_schuss_optimizer(get_params(source)), source, "not among the classes"
    )


def test_load_from_refuses_a_subclass_a_checkpoint_and_other_tensors():
    class AdamW(torch.optim.AdamW):
        pass

    params = make_weights()
    target = schuss.AdamW(params)
    assert_optimizer_refused(target, AdamW(params), "not among the classes.*state_dict")
    assert_optimizer_refused(target, torch.optim.AdamW(make_weights()), "no tensor in common")
    checkpoint = torch.optim.AdamW(params).state_dict()
    assert_refused(target, TypeError, "load_state_dict", lambda: target.load_from(checkpoint))


@pytest.mark.parametrize("location", ["defaults", "attribute"])
def test_option_of_a_newer_release_is_refused(location, monkeypatch):
    import timm.optim

    class Lion(timm.optim.Lion):
        def __init__(self, params, lr, new_option=True):
            super().__init__(params, lr)
            if location == "attribute":
                self.new_option = new_option
            else:
                self.defaults["new_option"] = self.param_groups[0]["new_option"] = new_option

    monkeypatch.setattr(timm.optim, "Lion", Lion)
    source = build_trained_peer(Peer("timm.optim.Lion", "Lion"))
    target = schuss.Lion(get_params(source))
    assert_optimizer_refused(target, source, "new_option=True is not a known setting")
    if location == "defaults":
        assert_checkpoint_refused(target, source.state_dict(), "new_option=True")


@pytest.mark.parametrize("route", ["load_from", "load_state_dict"])
@pytest.mark.parametrize("peer", [TORCH_ADAMW, TIMM_LION], ids=str)
def test_user_and_scheduler_keys_are_loaded(peer, route):
    source = build_trained_peer(peer)
    params = get_params(source)
    torch.optim.lr_scheduler.OneCycleLR(source, 0.1, total_steps=10)
    source.param_groups[0].update(name="backbone", lr_scale=0.5, layer=3)
    # Only in a checkpoint from outside torch.optim can "layer" be mistaken for a setting.
    is_ambiguous = peer is TIMM_LION and route == "load_state_dict"
    target = peer.build_schuss_optimizer(
        [{"params": params, **({"layer": 0} if is_ambiguous else {})}]
    )
    getattr(target, route)(source if route == "load_from" else source.state_dict())
    for key in ("name", "lr_scale", "layer", "initial_lr", "max_lr", "min_lr", "base_momentum"):
        assert target.param_groups[0][key] == source.param_groups[0][key]
    assert_same_updates(target, source, params, 1e-4)


def test_checkpoint_with_an_empty_group_and_a_key_of_one_group_is_loaded():
    import timm.optim

    params = make_weights((3, 4), (5,))
    source = timm.optim.Lion([{"params": params, "layer": 3}, {"params": []}], 0.1, **DECAY)
    run_steps(source)
    target = schuss.Lion([{"params": params}, {"params": []}])
    target.load_state_dict(source.state_dict())
    assert [group.get("layer") for group in target.param_groups] == [3, None]
    assert not any("caution" in group for group in target.param_groups)
    assert_same_updates(target, source, params, 1e-4)


def test_one_cycle_keeps_its_max_lr_after_a_load_from_optimi():
    source = build_trained_peer(Peer("optimi.AdamW", "AdamW", NO_TRITON))
    torch.optim.lr_scheduler.OneCycleLR(source, 0.1, total_steps=10, cycle_momentum=False)
    target = schuss.AdamW(get_params(source))
    target.load_from(source)
    assert target.param_groups[0]["max_lr"] == 0.1


@pytest.mark.parametrize(
    ("key", "value", "neutral_value"),
    [("lr_mult", 0.1, 1.0), ("cautious", True, False), ("max_grad_norm", 0.01, None)],
)
def test_user_key_that_schuss_would_apply_is_refused(key, value, neutral_value):
    source = build_trained_peer(TORCH_ADAMW)
    params = get_params(source)
    target = schuss.AdamW(params)
    source.param_groups[0][key] = value
    assert_optimizer_refused(target, source, f"would apply the group key {key}={value}")
    assert_checkpoint_refused(target, source.state_dict(), f"{key}={value}")
    source.param_groups[0][key] = neutral_value
    target.load_from(source)
    assert_same_updates(target, source, params, 1e-4)


@pytest.fixture
def bitsandbytes_manager(monkeypatch):
    from bitsandbytes.optim import GlobalOptimManager

    monkeypatch.setattr(GlobalOptimManager, "_instance", None)
    return GlobalOptimManager.get_instance()


@pytest.mark.parametrize("step_count", [0, 2])
@pytest.mark.parametrize("method", ["override_config", "register_module_override"])
@pytest.mark.parametrize("override", [{"lr": 1.0}, {"optim_bits": 32}], ids=str)
def test_bitsandbytes_overrides_may_only_select_storage(
    bitsandbytes_manager, override, method, step_count
):
    model = make_network()
    params = list(model.parameters())
    if method == "override_config":
        bitsandbytes_manager.override_config(model[1].weight, key_value_dict=override)
    else:
        bitsandbytes_manager.register_module_override(model[1], "weight", override)
    source = build_trained_peer(Peer("bitsandbytes.optim.AdamW8bit", "AdamW"), params, step_count)
    target = schuss.AdamW(params)
    if "lr" in override:
        assert_optimizer_refused(target, source, r"overrides \['lr'\] for parameter 2")
    else:
        target.load_from(source)
        assert_same_updates(target, source, params, 1e-4)


@pytest.mark.parametrize("setting", [{"max_unorm": 0.1}, {"skip_zeros": True}], ids=str)
def test_bitsandbytes_settings_outside_the_groups_are_refused(setting):
    source = build_trained_peer(Peer("bitsandbytes.optim.AdamW", "AdamW"), step_count=0)
    vars(source.args).update(setting)
    assert_optimizer_refused(schuss.AdamW(get_params(source)), source, next(iter(setting)))


@pytest.mark.parametrize("peer", SUPPORTED_PEERS, ids=str)
def test_optimizer_that_has_not_stepped_agrees_or_is_refused(peer):
    source = build_trained_peer(peer, step_count=0)
    params = get_params(source)
    target = peer.build_schuss_optimizer(params, live=True)
    if peer.path in (f"{PO}.ADOPT", f"{PO}.RAdam"):
        assert_optimizer_refused(target, source, "first step|skips step 1")
        return
    target.load_from(source)
    is_quantized = peer.path.startswith(("bitsandbytes", "torchao"))
    assert_same_updates(target, source, params, 0.2 if is_quantized else max(peer.tolerance, 1e-3))


@pytest.mark.parametrize("block_size", [256, 2048, None])
def test_each_bitsandbytes_block_size_is_dequantized(block_size):
    element_count = 4500
    elements_per_scale = block_size or element_count
    codes = torch.randint(256, (50, 90), dtype=torch.uint8)
    scales = torch.rand(-(-element_count // elements_per_scale))
    state = dict(step=2, state1=codes, qmap1=torch.linspace(0, 1, 256))
    state["absmax1" if block_size else "max1"] = scales
    group = dict(params=[0], lr=0.1, betas=(0.9, 0.99), eps=0.0, weight_decay=0)
    params = make_weights((50, 90))
    target = schuss.Lion(params)
    target.load_state_dict({"state": {0: state}, "param_groups": [group]})
    expected = codes.flatten() / 255 * scales[torch.arange(element_count) // elements_per_scale]
    assert_all_close([target.get_state(params[0])["exp_avg"].flatten()], [expected])


def test_timm_muon_parameters_without_state_get_the_rule_that_timm_selects():
    shapes = [(8,), (8, 8), (3, 8), (4, 512), (4, 513), (8, 1, 3, 3), (1, 8, 8), (8, 2, 2)]
    peer = Peer("timm.optim.Muon", "Muon", shapes=shapes)
    source = build_trained_peer(peer, step_count=0)
    params = get_params(source)
    target = schuss.Muon([{"params": params, "adamw": "by_shape"}])
    target.load_from(source)
    run_steps(source, steps=1)
    expected = {param for param in params if source.state[param]["use_muon"]}
    assert len(expected) == 3
    assert set(target.param_groups[0]["params"]) == expected


@pytest.mark.parametrize("is_step_per_parameter", [False, True], ids=["apex", "DeepSpeed"])
def test_fused_adam_checkpoint_layout(is_step_per_parameter):
    reference = torch.optim.AdamW(make_weights(*SHAPES), 0.1, weight_decay=0.3)
    run_steps(reference)
    checkpoint = copy.deepcopy(reference.state_dict())
    group = {key: reference.defaults[key] for key in ("lr", "betas", "eps", "weight_decay")}
    group |= dict(params=[0, 1], bias_correction=True, step=1 if is_step_per_parameter else 3)
    checkpoint["param_groups"] = [group]
    if not is_step_per_parameter:
        for param_state in checkpoint["state"].values():
            del param_state["step"]
    target = schuss.AdamW(get_params(reference))
    target.load_state_dict(checkpoint)
    assert_same_updates(target, reference, get_params(reference), 1e-5)
    group["bias_correction"] = False
    assert_checkpoint_refused(target, checkpoint, "bias_correction")


@pytest.mark.parametrize("is_decoupled", [False, True])
def test_load_from_reads_adam_w_mode_of_fused_adam(is_decoupled, monkeypatch):
    class FusedAdam(torch.optim.Optimizer):
        def __init__(self, params, adam_w_mode, master_weights=False):
            defaults = dict(lr=0.1, bias_correction=True, betas=(0.8, 0.9), eps=1e-8)
            super().__init__(params, defaults | DECAY)
            self.adam_w_mode = int(adam_w_mode)
            self.master_weights = master_weights

    monkeypatch.setitem(sys.modules, "apex.optimizers", SimpleNamespace(FusedAdam=FusedAdam))
    params = make_weights()
    target = schuss.Adam(params, decoupled_weight_decay=not is_decoupled)
    target.load_from(FusedAdam(params, is_decoupled))
    assert target.param_groups[0]["decoupled_weight_decay"] is is_decoupled
    assert_optimizer_refused(target, FusedAdam(params, True, True), "master_weights=True")


def test_one_rank_of_distributed_muon_is_refused():
    source = build_trained_peer(Peer("muon.SingleDeviceMuon", "Muon", shapes=((8, 8), (8, 8))))
    params = get_params(source)
    del source.state[params[1]]
    assert_optimizer_refused(schuss.Muon(params), source, "one rank of several")


@pytest.mark.parametrize("shape", [(64, 16, 1, 1), (8, 8, 3, 1), (8, 8, 2, 2, 2)], ids=str)
def test_convolution_with_an_ambiguous_muon_scale_is_refused(shape):
    group = dict(params=[0], lr=0.02, momentum=0.95, weight_decay=0)
    checkpoint = {"state": {0: {"momentum_buffer": torch.ones(shape)}}, "param_groups": [group]}
    assert_checkpoint_refused(schuss.Muon(make_weights(shape)), checkpoint, "update scale|stack of")


@pytest.mark.parametrize("path", ["torch.optim.Muon", "muon.SingleDeviceMuon", "timm.optim.Muon"])
def test_muon_load_resets_the_matrix_layout(path):
    source = build_trained_peer(Peer(path, "Muon", shapes=((32, 8),)))
    params = get_params(source)
    target = schuss.Muon([{"params": params, "transposed": True, "split": 2}])
    target.load_from(source)
    assert_same_updates(target, source, params, 0.05)


@pytest.mark.parametrize("path", ["timm.optim.Muon", "muon.SingleDeviceMuonWithAuxAdam"])
def test_muon_of_a_module_takes_the_rules_and_learning_rates_of_the_source(path):
    model = make_network()
    params = list(model.parameters())
    source = build_trained_peer(next(peer for peer in SUPPORTED_PEERS if peer.path == path), params)
    target = schuss.Muon(model, lr=0.5, weight_decay=0)
    target.load_from(source)
    assert_same_updates(target, source, params, 0.05)


def test_kahan_sums_become_residuals():
    import optimi

    (param,) = make_weights((40, 30), dtype=torch.bfloat16)
    source = optimi.AdamW([param], 1e-3, weight_decay=0)
    run_steps(source)
    expected = param.detach().float() + source.state[param]["kahan_comp"]
    target = schuss.AdamW([param])
    target.load_from(source)
    bits = param.detach().float().view(torch.int32) + target.state[param]["weight_residual"]
    assert (bits.view(torch.float32) == expected).float().mean() > 0.98
    assert (param == expected).float().mean() < 0.2
    assert target.param_groups[0]["rounding"] == "compensated"


def test_tensor_learning_rates_with_equal_repr_stay_distinct():
    model = make_network()
    learning_rates = [2e-4 * 0.95 ** (3 - index) for index in range(4)]
    groups = [
        {"params": layer.parameters(), "lr": torch.tensor(lr)}
        for layer, lr in zip(model, learning_rates, strict=True)
    ]
    target = schuss.AdamW(model, lr=2e-4, layer_decay=0.95, weight_decay=0)
    target.load_from(torch.optim.AdamW(groups, weight_decay=0))
    actual = {float(group["lr"] * group["lr_mult"]) for group in target.param_groups}
    assert sorted(actual) == pytest.approx(learning_rates)


def test_layer_decay_is_not_applied_on_top_of_loaded_learning_rates():
    model = make_network()
    groups = [
        {"params": layer.parameters(), "lr": 0.1 * 2**index} for index, layer in enumerate(model)
    ]
    source = torch.optim.AdamW(groups, weight_decay=0)
    run_steps(source)
    target = schuss.AdamW(model, lr=0.8, layer_decay=0.5, weight_decay=0)
    target.load_from(source)
    assert_same_updates(target, source, get_params(source), 1e-5)


@pytest.mark.parametrize("order", [1, -1])
def test_option_of_one_group_stays_with_its_parameters(order):
    unclipped, clipped = make_weights((2,), (2,))
    source = schuss.SGD(
        [{"params": [unclipped]}, {"params": [clipped], "spike_clip": 2.0}][::order]
    )
    target = schuss.SGD([unclipped, clipped])
    target.load_from(source)
    spike_clips = {group["params"][0]: group["spike_clip"] for group in target.param_groups}
    assert (spike_clips[unclipped], spike_clips[clipped]) == (None, 2.0)


def test_load_does_not_make_the_option_of_one_group_a_default():
    optimizer = schuss.SGD([{"params": make_weights(), "adaptive_clip": 0.01}])
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.add_param_group({"params": make_weights()})
    assert [group.get("adaptive_clip") for group in optimizer.param_groups] == [0.01, None]


def test_parameters_missing_from_the_source_get_new_state_and_a_warning():
    source = torch.optim.AdamW(make_weights())
    run_steps(source)
    target = schuss.AdamW([*get_params(source)[1:], *make_weights((2,))])
    with pytest.warns(schuss.SchussWarning, match="lacks 1 weights"):
        target.load_from(source)
    run_steps(target, steps=1)
    assert [target.state[param]["step"] for param in get_params(target)] == [4, 4, 1]


def test_load_from_schuss_converts_the_state_dtype_and_shares_no_memory():
    (param,) = make_weights((64, 64))
    source = schuss.AdamW([param], ema_decay=0.5)
    run_steps(source)
    target = schuss.AdamW([param], state_dtype="int8")
    target.load_from(source)
    source_state = copy.deepcopy(source.state[param])
    assert_identical(target.get_state(param)["ema"], source_state["ema"])
    run_steps(target)
    assert_identical(source.state[param], source_state)
    assert "exp_avg_int8" in target.state[param]
