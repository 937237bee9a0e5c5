"""Optimizers of other libraries, each with the schuss algorithm that continues from it."""

import io
import pkgutil
from dataclasses import dataclass, field

import torch
from torch import nn

import schuss
from schuss.groups import normalize_param_groups

from support.cases import get_params

SHAPES = ((64, 128), (70,))  # The matrix is large enough for bitsandbytes and torchao to quantize.


@dataclass(frozen=True)
class Peer:
    path: str
    algorithm: str
    arguments: dict = field(default_factory=dict)
    tolerance: float = 1e-4  # relative to the norm of the update
    unsaved: dict = field(default_factory=dict)  # schuss's arguments for what a checkpoint omits
    shapes: tuple = SHAPES

    def build_schuss_optimizer(self, params, live=False):
        """Build the schuss optimizer, with an `lr` that the load must replace."""
        if self.algorithm == "Muon":  # There is no module to supply roles.
            params = [group | {"adamw": "by_shape"} for group in normalize_param_groups(params)]
        return schuss.create(self.algorithm, params, **{"lr": 0.5} | ({} if live else self.unsaved))

    def __str__(self):
        return "-".join([self.path, self.algorithm, *self.arguments])


def build_trained_peer(peer, params=None, step_count=6):
    """Build the peer's optimizer and step it, from the same weights and gradients in each call."""
    torch.manual_seed(0)
    params = params or [torch.randn(shape).mul_(0.1).requires_grad_() for shape in peer.shapes]
    optimizer_class = pkgutil.resolve_name(peer.path)
    if peer.path.endswith(("AuxAdam", "pytorch_optimizer.Muon")):
        groups = [
            {"params": [param for param in params if param.ndim > 1], "use_muon": True},
            {"params": [param for param in params if param.ndim < 2], "use_muon": False},
        ]
        if peer.path.endswith("AuxAdam"):  # Its constructor takes only groups.
            groups = [groups[0] | MOMENTUM, groups[1] | BETAS]
        optimizer = optimizer_class(groups, **peer.arguments)
    else:
        optimizer = optimizer_class(params, **{"lr": 0.01} | peer.arguments)
    if hasattr(optimizer, "train"):
        optimizer.train()
    if peer.path.startswith("torchao"):  # Prevent torchao from compiling its step.
        optimizer.step = torch.compiler.set_stance("force_eager")(optimizer.step)
    for _ in range(step_count):
        for param in get_params(optimizer):
            param.grad = torch.randn_like(param) + 0.5
        optimizer.step()
    return optimizer


DECAY = dict(weight_decay=0.2)
BETAS = DECAY | dict(betas=(0.7, 0.9))
MOMENTUM = DECAY | dict(momentum=0.8)
NO_TRITON = dict(triton=False)
PO = "pytorch_optimizer"
SUPPORTED_PEERS = [
    Peer("bitsandbytes.optim.AdamW8bit", "AdamW", BETAS, 0.05),
    Peer("bitsandbytes.optim.AdamW32bit", "AdamW", BETAS),
    Peer("bitsandbytes.optim.Adam32bit", "Adam", BETAS),
    Peer("bitsandbytes.optim.Lion8bit", "Lion", BETAS, 0.1),
    Peer("bitsandbytes.optim.AdEMAMix8bit", "AdEMAMix", DECAY | dict(t_alpha=20, t_beta3=30), 0.05),
    Peer("bitsandbytes.optim.SGD8bit", "SGD", MOMENTUM, 0.05),
    Peer("bitsandbytes.optim.RMSprop8bit", "RMSprop", DECAY | dict(alpha=0.8), 0.05),
    Peer("bitsandbytes.optim.Adagrad8bit", "Adagrad", DECAY, 0.05),
    Peer("torchao.optim.AdamW8bit", "AdamW", BETAS, 0.05),
    Peer("torchao.optim.AdamW4bit", "AdamW", BETAS, 0.15),
    Peer("torchao.optim.AdamWFp8", "Adam", BETAS, 0.05, dict(decoupled_weight_decay=True)),
    Peer("timm.optim.AdamWLegacy", "AdamW", BETAS),
    Peer("timm.optim.AdamWLegacy", "Adam", BETAS | dict(caution=True)),
    Peer("timm.optim.Lion", "Lion", BETAS),
    Peer("timm.optim.Lion", "Lion", BETAS | dict(caution=True)),
    Peer("timm.optim.SGDW", "SGD", dict(momentum=0.8)),
    Peer("timm.optim.NAdamLegacy", "NAdam", BETAS),
    Peer("timm.optim.Adan", "Adan", DECAY),
    Peer("timm.optim.Adan", "Adan", DECAY | dict(no_prox=True)),
    Peer("timm.optim.Adopt", "ADOPT", BETAS),
    Peer("timm.optim.Adopt", "ADOPT", BETAS | dict(decoupled=True, clip_exp=None)),
    Peer("timm.optim.Lamb", "LAMB", BETAS),
    Peer("timm.optim.Lamb", "LAMB", dict(weight_decay=0, max_grad_norm=None)),
    Peer("timm.optim.Lamb", "LAMB", BETAS | dict(trust_clip=True, max_grad_norm=None)),
    Peer("timm.optim.Lars", "LARS", MOMENTUM | dict(lr=2.0, trust_coeff=0.02)),
    Peer("timm.optim.Lars", "LARS", MOMENTUM | dict(nesterov=True, trust_clip=True, eps=20.0)),
    Peer("timm.optim.Muon", "Muon", MOMENTUM | dict(fallback_lr_scale=0.3), 0.05),
    Peer("schedulefree.AdamWScheduleFree", "ScheduleFreeAdamW", BETAS | dict(warmup_steps=8)),
    Peer("prodigyopt.Prodigy", "Prodigy", DECAY | dict(lr=1.0, d0=1e-3)),
    Peer("prodigyopt.Prodigy", "Prodigy", dict(lr=1.0, d0=1e-3, betas=(0.0, 0.9))),
    Peer(f"{PO}.Lion", "Lion", BETAS),
    Peer(f"{PO}.Lion", "Lion", dict(maximize=True), unsaved=dict(maximize=True)),
    Peer(f"{PO}.AdEMAMix", "AdEMAMix", DECAY | dict(weight_decouple=True, t_alpha_beta3=20)),
    Peer(f"{PO}.LARS", "LARS", MOMENTUM | dict(lr=2.0, trust_coefficient=0.02)),
    Peer(f"{PO}.Adan", "Adan", DECAY),
    Peer(f"{PO}.ADOPT", "ADOPT", BETAS),
    Peer(f"{PO}.ADOPT", "ADOPT", dict(clip_lambda=None), unsaved=dict(clip_exp=None)),
    Peer(f"{PO}.Muon", "Muon", MOMENTUM | dict(use_adjusted_lr=True), 0.05),
    Peer(f"{PO}.CAME", "CAME", DECAY),
    Peer(f"{PO}.StableAdamW", "StableAdamW", BETAS),
    Peer(f"{PO}.RAdam", "RAdam", BETAS),
    Peer(f"{PO}.AdaMax", "Adamax", BETAS),
    Peer(f"{PO}.ScheduleFreeAdamW", "ScheduleFreeAdamW", BETAS),
    Peer("optimi.AdamW", "AdamW", BETAS | NO_TRITON),
    Peer("optimi.Adam", "Adam", BETAS | NO_TRITON),
    Peer("optimi.Adam", "AdamW", NO_TRITON | dict(weight_decay=9e-4, decouple_lr=True)),
    Peer("optimi.Lion", "Lion", NO_TRITON | dict(weight_decay=9e-4, decouple_lr=True)),
    Peer("optimi.SGD", "SGD", MOMENTUM | NO_TRITON),
    Peer("optimi.Adan", "Adan", DECAY | NO_TRITON),
    Peer("optimi.RAdam", "RAdam", BETAS | NO_TRITON),
    Peer("optimi.StableAdamW", "StableAdamW", BETAS | NO_TRITON),
    Peer("muon.SingleDeviceMuon", "Muon", MOMENTUM, 0.05, shapes=((128, 64),)),
    Peer("muon.SingleDeviceMuonWithAuxAdam", "Muon", {}, 0.05),
]


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 9), nn.Linear(9, 10), nn.Linear(10, 3))


def save_and_load(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_same_updates(optimizer, reference, params, tolerance):
    """Assert that two optimizers of the same `params` move them equally, also as `lr` changes."""
    updates = record_updates(optimizer, params)
    assert compute_relative_error(updates, record_updates(reference, params)) <= tolerance


def record_updates(optimizer, params):
    """Take three steps on fixed gradients, restore `params`, and return their displacements.

    Each group's `lr` is halved after each step, as by a scheduler.
    """
    initial_values = [param.detach().clone() for param in params]
    for step in range(3):
        generator = torch.Generator().manual_seed(step)
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(param)
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] / 2
    updates = []
    for param, initial_value in zip(params, initial_values, strict=True):
        updates.append(param.detach() - initial_value)
        param.data.copy_(initial_value)
    return updates


def compute_relative_error(updates, expected_updates):
    """Return the largest error of any tensor, relative to the norm of its expected update."""
    pairs = zip(updates, expected_updates, strict=True)
    errors = [(update - expected).norm() / expected.norm() for update, expected in pairs]
    return float(torch.stack(errors).max())
