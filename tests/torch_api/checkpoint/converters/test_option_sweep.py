"""For each constructor option of each accepted class, the next steps agree or the load is refused.

The options come from the installed signatures, so a new one fails here until it has a value.
"""

import copy
import importlib.util
import inspect
import pkgutil
from dataclasses import replace

import pytest

import schuss
from schuss.torch_api.checkpoint.converters.libraries import CONVERTERS

from support.cases import TORCH_CASES, assert_identical, clone_weights, get_params, take_snapshot
from support.peers import PO, Peer, build_trained_peer, compute_relative_error, record_updates

pytestmark = pytest.mark.filterwarnings("ignore")  # The peers warn about many of these options.

VALUES = {
    **dict.fromkeys(("foreach", "fused", "kahan_sum"), (False, True)),
    **dict.fromkeys(("eps", "eps1", "eps2", "adamw_eps", "dampening", "lr_decay"), (0.3,)),
    **dict.fromkeys(("t_alpha", "t_beta3", "t_alpha_beta3", "warmup_steps"), (20,)),
    **dict.fromkeys(("clip_threshold", "clipping_threshold", "safety_factor", "d"), (1.5,)),
    **dict.fromkeys(("alpha", "rho", "beta3", "r", "weight_lr_power", "d_coef"), (0.6,)),
    **dict.fromkeys(("schedule_decay", "momentum_decay", "lambd", "adamw_wd"), (0.2,)),
    **dict.fromkeys(("trust_coeff", "trust_coefficient", "max_lr", "adamw_lr"), (0.04,)),
    **dict.fromkeys(("slice_p", "decoupling_c", "ns_steps", "t0", "growth_rate"), (3,)),
    "lr": (0.03,),
    "weight_decay": (0.5,),
    "momentum": (0, 0.5),
    "adamw_betas": ((0.5, 0.6),),
    "etas": ((0.3, 1.5),),
    "step_sizes": ((0.005, 0.01),),
    "beta2_decay": (-0.5,),
    "initial_accumulator_value": (0.5,),
    "max_grad_norm": (0.5,),
    "clip_exp": (None, 0.1),
    "clip_lambda": (None, lambda step: 0.1),
    "n_sma_threshold": (8,),
    "d0": (0.01,),
    "optim_bits": (8,),
    "min_8bit_size": (16,),
    "block_size": (64,),
    "max_unorm": (0.01,),
    "ns_coefficients": ((2.0, -1.5, 0.5),),
    "ns_coeffs": ("quintic", "polar_express", (2.0, -1.5, 0.5)),
    "ns_method": ("gram_newton_schulz",),
    "ns_reset_steps": ((1, 3),),
    "adjust_lr_fn": ("original", "match_rms_adamw"),
    "conv_mode": ("batched",),
    "algo": ("adamuon",),
    "fallback_lr_scale": (0.3,),
}
CLASS_VALUES = {
    "torch.optim.Adafactor": {"eps": ((0.3, 0.2),)},
    "torch.optim.Muon": {"adjust_lr_fn": ("match_rms_adamw", "spectral_unclamped")},
    "timm.optim.Muon": {
        "adjust_lr_fn": (None, "original", "rms_to_rms"),
        "ns_coefficients": ("original", "polar_express", (2.0, -1.5, 0.5)),
    },
}
KEYWORD_FLAGS = ("adanorm", "adam_debias", "use_gc", "cautious", "stable_adamw", "use_palm")
"""pytorch_optimizer reads these from `**kwargs`."""

NOT_RUNNABLE = {"capturable", "differentiable", "triton", "use_triton", "fsdp_in_use", "args"}
"""Options that need a GPU, a process group or an autograd graph. `args` repeats other options."""
UNSAVED = {
    PO: {"maximize", "clip_threshold", "clip_lambda", "n_sma_threshold"},
    "lion_pytorch": {"decoupled_weight_decay"},
}
"""Options that checkpoints omit, as the manual says. Only `load_from` can see them."""

REFUSED = {
    "timm.optim.AdamWLegacy": "clipping_threshold corrected_weight_decay*",
    "timm.optim.Lion": "corrected_weight_decay*",
    "timm.optim.Adan": "caution",
    "timm.optim.Adopt": "caution corrected_weight_decay*",
    "timm.optim.Lamb": "bias_correction grad_averaging caution decoupled_decay*",
    "timm.optim.Lars": "dampening",
    "timm.optim.SGDW": "caution weight_decay",
    "timm.optim.Muon": "nesterov safety_factor conv_mode algo scale_eps adjust_lr_fn "
    "ns_coefficients",
    "optimi.Adan": "adam_wd*",
    "optimi.RAdam": "eps",
    "optimi.SGD": "dampening decouple_wd* decouple_lr*",
    "prodigyopt.Prodigy": "slice_p",
    f"{PO}.LARS": "dampening",
    f"{PO}.ADOPT": "clip_lambda fixed_decay*",
    f"{PO}.CAME": "ams_bound weight_decouple* fixed_decay*",
    f"{PO}.RAdam": "n_sma_threshold weight_decouple* fixed_decay*",
    f"{PO}.ScheduleFreeAdamW": "decoupling_c ams_bound use_palm",
    **{f"{PO}.{name}": "weight_decouple*" for name in ("StableAdamW", "Muon")},
    **{
        f"{PO}.{name}": "weight_decouple* fixed_decay*"
        for name in ("Lion", "AdEMAMix", "AdaMax", "AdaDelta")
    },
}
"""The only options for which a load may be refused. With a star, only if there is weight decay."""

BASE_ARGUMENTS = {
    "timm.optim.Lars": dict(lr=1.0, momentum=0.8, trust_coeff=0.02),
    f"{PO}.LARS": dict(lr=1.0, trust_coefficient=0.02),
    f"{PO}.AdEMAMix": dict(weight_decouple=True),
    "prodigyopt.Prodigy": dict(lr=1.0, d0=1e-3),
    "torch.optim.Adadelta": dict(lr=1.0),
    f"{PO}.AdaDelta": dict(lr=1.0),
}
MATRIX_SHAPES = ((24, 8), (8, 16))


def make_peer(module, name, algorithm):
    path = f"{module}.{name}"
    arguments = dict(triton=False) if module == "optimi" else {}
    arguments |= dict(momentum=0.8) if algorithm == "SGD" else {}
    arguments |= BASE_ARGUMENTS.get(path, {})
    shapes = (*MATRIX_SHAPES, (8, 4, 2, 2), (6, 8, 9), (12,))
    if path in ("torch.optim.Muon", "muon.SingleDeviceMuon"):
        shapes = MATRIX_SHAPES
    elif module == "muon":
        shapes = (*MATRIX_SHAPES, (6, 8, 9), (12,))
    if algorithm == "Adam" and name.startswith(("AdamW", "PagedAdamW")):
        algorithm = "AdamW"
    tolerance = 0.06 if algorithm == "Muon" else 1e-3  # Newton-Schulz runs in bfloat16
    return Peer(path, algorithm, arguments, tolerance, shapes=shapes)


def list_peers():
    peers = {
        f"{converter.module}.{name}": make_peer(converter.module, name, converter.algorithms[0])
        for converter in CONVERTERS
        if importlib.util.find_spec(converter.module.partition(".")[0])
        for name in converter.classes
    }
    for case in TORCH_CASES:
        if case.name != "SparseAdam":  # which takes no dense gradient
            peers[f"torch.optim.{case.name}"] = make_peer("torch.optim", case.name, case.name)
    return list(peers.values())


def list_options(peer):
    """Yield a name and a non-default value for each option of the peer's constructor."""
    parameters = inspect.signature(pkgutil.resolve_name(peer.path)).parameters
    values = VALUES | CLASS_VALUES.get(peer.path, {})
    for name, parameter in parameters.items():
        default = peer.arguments.get(name, parameter.default)
        if name in {"params", "param_groups", *NOT_RUNNABLE}:
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            yield from ((flag, True) for flag in KEYWORD_FLAGS)
        elif name == "betas":
            yield name, (0.6, 0.8, 0.9)[: len(default)]
        elif isinstance(default, bool):
            yield name, not default
        else:
            yield from ((name, value) for value in values[name])


def is_refused_by_library(peer, name, value):
    if not peer.path.startswith("bitsandbytes"):
        return False
    unimplemented = {"amsgrad", "centered", "lr_decay", "initial_accumulator_value"}
    is_fixed_width = name == "optim_bits" and peer.path.endswith("8bit")
    return name in unimplemented or is_fixed_width or (name, value) == ("momentum", 0)


def try_load(optimizer, method_name, argument):
    """Return whether the load succeeds. If it is refused, check that nothing has changed."""
    before = take_snapshot(optimizer)
    try:
        getattr(optimizer, method_name)(argument)
    except ValueError:
        assert_identical(take_snapshot(optimizer), before)
        return False
    return True


def find_faults(peer, option=None):
    """Load the peer by both routes, and describe each wrong update or unexpected refusal."""
    source = build_trained_peer(peer, step_count=8)
    params = get_params(source)
    library = peer.path.partition(".")[0]
    refusable = REFUSED.get(peer.path, "").split()
    has_decay = any(group.get("weight_decay") for group in source.param_groups)
    may_refuse = option in refusable or (has_decay and f"{option}*" in refusable)
    may_refuse |= option in KEYWORD_FLAGS and library == PO
    if library == "bitsandbytes":  # Its kernels ignore these, and checkpoints do not tell which.
        may_refuse = (peer.algorithm, option) in {("SGD", "dampening"), ("RMSprop", "momentum")}

    updates = {}
    faults = []
    for route in ("load_from", "load_state_dict"):
        if route == "load_state_dict" and option in UNSAVED.get(library, ()):
            continue
        target_params = params if route == "load_from" else clone_weights(params)
        remaining = iter(target_params)
        layout = dict(flatten=True, adamw="by_shape") if peer.algorithm == "Muon" else {}
        groups = [
            {"params": [next(remaining) for _ in group["params"]], **layout}
            for group in source.param_groups
        ]
        target = schuss.create(peer.algorithm, groups, lr=0.5, backend="torch")
        argument = source if route == "load_from" else copy.deepcopy(source.state_dict())
        if try_load(target, route, argument):
            updates[route] = record_updates(target, target_params)
        elif not may_refuse:
            faults.append(f"{route} refuses {peer.arguments}")
    expected = record_updates(source, params)
    tolerance = 0.15 if option == "min_8bit_size" else peer.tolerance
    for route, actual in updates.items():
        if not (error := compute_relative_error(actual, expected)) <= tolerance:
            faults.append(f"{route} is off by {error:.2g} with {peer.arguments}")
    return faults


@pytest.mark.slow
@pytest.mark.parametrize("peer", list_peers(), ids=lambda peer: peer.path)
def test_each_option_agrees_or_is_refused(peer):
    parameters = inspect.signature(pkgutil.resolve_name(peer.path)).parameters
    has_decay = "weight_decay" in parameters and peer.path != "timm.optim.SGDW"
    decays = [dict(weight_decay=0.2), dict(weight_decay=0.0)] if has_decay else [{}]
    faults = []
    for decay in decays:
        base = replace(peer, arguments=peer.arguments | decay)
        faults += find_faults(base)
        for name, value in list_options(peer):
            # Without decay, only a flag can select another rule.
            is_repeat = decay is not decays[0] and not isinstance(value, bool)
            if not (is_repeat or is_refused_by_library(peer, name, value)):
                faults += find_faults(replace(base, arguments=base.arguments | {name: value}), name)
    assert not faults, "\n".join(faults)
