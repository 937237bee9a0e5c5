"""Records what a release saves and offers, for compatibility tests of later releases.

    PYTHONPATH=tests python -m support.releases tests/data/release_4

It writes checkpoints and pickles, distributed checkpoints, runs of Trainer and Lightning, the
manual's programs, and the arguments of the names that the manual shows. Never regenerate a record
after its release: it represents the files that users have saved.
"""

import copy
import inspect
import io
import json
import lzma
import pickle
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import nn

import schuss
from schuss import classic, schedules

from support import distributed_records, pages
from support.cases import ALL_OPTIONS, CLASSES_BY_ALGORITHM, get_case, get_params
from support.distributed_records import make_deterministic_tensor
from support.fuzzing import rejects_option
from support.offload import simulate_offload_device

FORMATS = {
    "bfloat16": (torch.bfloat16, {}),
    "bfloat16, compensated": (torch.bfloat16, dict(rounding="compensated")),
    "float16, compensated": (torch.float16, dict(rounding="compensated", state_dtype="bfloat16")),
    "float16, nearest": (torch.float16, dict(rounding="nearest")),
    "float64": (torch.float64, {}),
}
OFFLOAD_OPTIONS = dict(state_device="cpu", grad_dtype="int8", grad_device="cpu", ema_decay=0.9)
SETUPS = {
    **{name: (name, torch.float32, {}) for name in CLASSES_BY_ALGORITHM},
    **{
        f"{name}, every option": (name, torch.float32, ALL_OPTIONS) for name in CLASSES_BY_ALGORITHM
    },
    **{f"AdamW, {name}": ("AdamW", *format) for name, format in FORMATS.items()},
    **{
        f"{name}, int8": (name, torch.bfloat16, dict(state_dtype="int8"))
        for name in ("AdamW", "Adafactor", "Muon")
    },
    "Lion, int8, channels last": ("Lion", torch.float32, dict(state_dtype="int8")),
    **{
        f"{name}, int4": (name, torch.bfloat16, dict(state_dtype="int4"))
        for name in ("AdamW", "AdEMAMix")
    },
    "AdamW, options of release 2": (
        "AdamW",
        torch.float32,
        dict(spike_clip=1.1, adaptive_clip=0.5, cautious_decay=True, ema_decay=0.9, ema_every=2),
    ),
    "AdamW, with Lion": ("AdamW", torch.float32, dict(overrides={"1.*": {"algorithm": "lion"}})),
    **{
        f"{name}, {kind}, format 2": (name, torch.bfloat16, dict(state_dtype=kind, ema_decay=0.9))
        for name, kind in (("AdamW", "int4"), ("Lion", "int4"), ("NorMuon", "int8"))
    },
    "Muon, format 2": ("Muon", torch.float32, dict(layer_decay=0.5, layers="auto", spike_clip=1.1)),
    "SGD, dampening": ("SGD", torch.float32, dict(dampening=0.3)),
    "RMSprop, centered": ("RMSprop", torch.bfloat16, dict(centered=True, momentum=0.5)),
    "AdamW, int4, head": ("AdamW", torch.bfloat16, dict(state_dtype="int4")),
    "AdEMAMix, int4, wider second moment": ("AdEMAMix", torch.bfloat16, dict(state_dtype="int4")),
    "Muon, int8, depthwise": ("Muon", torch.float32, dict(state_dtype="int8")),
    "SOAP, depthwise": ("SOAP", torch.float32, {}),
    "AdamW, int8, offloaded": ("AdamW", torch.float32, dict(state_dtype="int8", **OFFLOAD_OPTIONS)),
    "AdamW, offloaded, evaluation": ("AdamW", torch.float32, OFFLOAD_OPTIONS),
    "AdamW, buffers, evaluation": ("AdamW", torch.float32, dict(ema_decay=0.9, ema_buffers=True)),
    "AdamW, compensated, evaluation": (
        "AdamW",
        torch.bfloat16,
        dict(ema_decay=0.9, ema_dtype="bfloat16", rounding="compensated"),
    ),
    "Lion, int8 average, evaluation": (
        "Lion",
        torch.float32,
        dict(ema_decay=0.9, ema_dtype="int8"),
    ),
    "ScheduleFreeAdamW, training": ("ScheduleFreeAdamW", torch.float32, {}),
    "ScheduleFreeAdamW, evaluation": ("ScheduleFreeAdamW", torch.float32, {}),
}
SCHEDULES = {
    "constant": lambda: schedules.constant(4),
    "inverse_sqrt": lambda: schedules.inverse_sqrt(2),
    "cosine": lambda: schedules.cosine(9, warmup_steps=2, min_factor=0.1),
    "linear": lambda: schedules.linear(9),
    "polynomial": lambda: schedules.polynomial(9, power=3),
    "wsd": lambda: schedules.wsd(9, decay_steps=5),
    "exponential": lambda: schedules.exponential(0.5, decay_steps=2),
    "multistep": lambda: schedules.multistep([2, 5]),
    "cosine_restarts": lambda: schedules.cosine_restarts(2, cycle_mult=2),
    "join": lambda: schedules.join([schedules.constant(), schedules.linear(5)], [4]),
}
SCHEDULERS = {
    **{
        name: lambda o, s=make_schedule: schuss.Scheduler(o, s())
        for name, make_schedule in SCHEDULES.items()
    },
    "warmup_start": lambda o: schuss.Scheduler(o, schedules.constant(5, warmup_start=0.1)),
    "betas[0]": lambda o: schuss.Scheduler(o, schedules.linear(9), key="betas[0]"),
    "NoneSchedule": lambda o: classic.NoneSchedule(o, 0.5),
    "WarmupSchedule": lambda o: classic.WarmupSchedule(o, 0.5, 5),
    "RSQRTSchedule": lambda o: classic.RSQRTSchedule(o, 0.5, 2, 16),
    "CosineSchedule": lambda o: classic.CosineSchedule(o, 0.5, 2, 9),
}


def build_optimizer(setup, **changes):
    name, dtype, options = SETUPS[setup]
    large_layer = nn.Conv2d(64, 64, 1) if "last" not in setup else nn.Conv2d(32, 32, 2)
    inner = [large_layer] if ", int" in setup else [nn.Linear(5, 5), nn.Conv2d(3, 4, (3, 2))]
    if "depthwise" in setup:
        inner.append(nn.Conv1d(4, 4, 3, groups=4))
    if "buffers" in setup:
        inner.append(nn.BatchNorm1d(4))
    head = nn.Linear(64, 65) if "head" in setup else nn.Linear(4, 1)
    model = nn.Sequential(nn.Linear(3, 3), *inner, head).to(dtype)
    if "last" in setup:
        model.to(memory_format=torch.channels_last)
    for index, param in enumerate(model.parameters()):
        param.detach().copy_(make_deterministic_tensor(param.shape, index))
    options = {
        key: value for key, value in options.items() if not rejects_option(get_case(name), key)
    }
    return get_case(name).build(model, **options | changes)


def run_training_steps(optimizer, steps):
    optimizer.train()
    for step in steps:
        for index, param in enumerate(get_params(optimizer)):
            param.grad = torch.empty_like(param).copy_(
                make_deterministic_tensor(param.shape, 100 * step + index)
            )
        optimizer.step()
    optimizer.zero_grad()
    return copy_weights(optimizer)


def copy_weights(optimizer):
    return [param.detach().clone() for param in get_params(optimizer)]


def build_scheduler(name):
    return SCHEDULERS[name](schuss.AdamW(nn.Linear(2, 2), lr=0.5))


def run_scheduler_steps(scheduler, steps):
    values = []
    for _ in range(steps):
        scheduler.optimizer.step()
        scheduler.step()
        group = scheduler.optimizer.param_groups[0]
        values += [group["lr"], group["betas"][0]]
    return values


def serialize_to_bytes(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def load_records(directory, suffix=".pt.xz"):
    """Return the records in `directory`, keyed by release name."""
    return {
        path.name.removesuffix(suffix): torch.load(io.BytesIO(lzma.decompress(path.read_bytes())))
        for path in sorted(directory.glob(f"release_?{suffix}"))
    }


def record_optimizer(setup):
    """Save an optimizer after three steps, in the mode that `setup` names, and take two more."""
    optimizer = build_optimizer(setup)
    run_training_steps(optimizer, range(3))
    if "evaluation" in setup:
        optimizer.eval()
    return dict(
        weights=copy_weights(optimizer),
        groups=[
            {key: value for key, value in group.items() if key not in ("params", "schuss")}
            for group in copy.deepcopy(optimizer.param_groups)
        ],
        checkpoint=serialize_to_bytes(optimizer.state_dict()),
        pickle=pickle.dumps(optimizer),
        next_weights=run_training_steps(optimizer, range(3, 5)),
    )


def record_release(earlier_records):
    """Record each optimizer and scheduler setup that is not in `earlier_records`."""
    optimizers = {}
    schedulers = {}
    recorded_names = {
        name for entry in earlier_records for name in (*entry["optimizers"], *entry["schedulers"])
    }
    for setup in (entry for entry in SETUPS if entry not in recorded_names):
        with simulate_offload_device() if "offloaded" in setup else nullcontext():
            optimizers[setup] = record_optimizer(setup)
    for name in (entry for entry in SCHEDULERS if entry not in recorded_names):
        scheduler = build_scheduler(name)
        run_scheduler_steps(scheduler, 3)
        schedulers[name] = dict(
            checkpoint=serialize_to_bytes(
                [scheduler.optimizer.state_dict(), scheduler.state_dict()]
            ),
            pickle=pickle.dumps(scheduler),
            next_values=run_scheduler_steps(scheduler, 4),
        )
    public = {
        name: pickle.dumps(public_object)
        for name, public_object in get_public_objects().items()
        if callable(public_object)
    }
    stepped = build_optimizer("AdamW")
    run_training_steps(stepped, range(1))
    values = [schuss.State(nonnegative=True, when="momentum"), stepped.report()]
    return dict(
        optimizers=optimizers, schedulers=schedulers, names=public, values=pickle.dumps(values)
    )


def get_public_objects():
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (schuss, schedules, classic)
        for name in module.__all__
    }


def get_public_signatures():
    """Return the name, kind and default of each parameter of each public object."""
    objects = get_public_objects()
    for path, cls in list(objects.items()):
        schuss_bases = [b for b in getattr(cls, "__mro__", ()) if b.__module__.startswith("schuss")]
        names = {name for base in schuss_bases for name in vars(base)} - {"rule"}
        objects |= {f"{path}.{n}": getattr(cls, n) for n in sorted(names) if n[0] != "_"}
    options = {f"option {key}": [] for key in sorted(schuss.Options.__annotations__)}
    return {
        path: describe_signature(public_object) for path, public_object in objects.items()
    } | options


_WITHOUT_SIGNATURE = (schuss.Options, schedules.Schedule, schuss.SchussWarning)


def describe_signature(public_object):
    has_signature = inspect.isfunction(public_object) or inspect.isclass(public_object)
    if not has_signature or any(public_object is other for other in _WITHOUT_SIGNATURE):
        return []
    parameters = inspect.signature(public_object).parameters.values()
    return [
        f"{parameter.name} {parameter.kind.name} {parameter.default!r}" for parameter in parameters
    ]


def get_manual_pages():
    return [pages.ROOT / "README.md", *sorted(pages.ROOT.glob("docs/*.md"))]


def get_documented_signatures():
    """Return the public signatures whose names occur in the manual."""
    words = {
        word for page in get_manual_pages() for word in re.findall(r"\w+", page.read_text("utf-8"))
    }
    subclass_member = re.compile(r"schuss(\.classic)?\.(?!Optimizer\.)(\w+)\.(\w+)")

    def is_inherited(name):
        match = subclass_member.fullmatch(name)
        return match and match[2] != "Scheduler" and hasattr(schuss.Optimizer, match[3])

    return {
        name: parameters
        for name, parameters in get_public_signatures().items()
        if re.split("[. ]", name)[-1] in words and not is_inherited(name)
    }


def get_manual_programs():
    """Return the manual's Python blocks, keyed by page name."""
    return {
        page.name: blocks for page in get_manual_pages() if (blocks := pages.read_code_blocks(page))
    }


def write_json_lines(path, mapping):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in mapping.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_records(stem):
    """Write the files `stem.*`, with the setups that no other release has recorded."""
    from support import framework_records  # It imports both frameworks, which takes seconds.

    for suffix, record_setups in (
        (".pt.xz", record_release),
        (".distributed.xz", distributed_records.record_checkpoints),
    ):
        records_by_release = load_records(stem.parent, suffix)
        records_by_release.pop(stem.name, None)
        records = record_setups(records_by_release.values())
        stem.with_suffix(suffix).write_bytes(lzma.compress(serialize_to_bytes(records)))
    write_json_lines(stem.with_suffix(".names.json"), get_documented_signatures())
    write_json_lines(stem.with_suffix(".programs.json"), get_manual_programs())
    framework_records.record_runs(stem.with_suffix(".hosts.tar.xz"))


if __name__ == "__main__":
    write_records(Path(sys.argv[1]).resolve())
