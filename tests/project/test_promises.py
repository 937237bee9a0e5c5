"""Checkpoints and pickles of every release load completely, and training continues as recorded."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import schuss
from schuss.runtime.parameters import ParameterInfo

from support import distributed_records, releases
from support.cases import assert_identical, get_params
from support.shards import assert_updates_close, gather_weights

DATA = Path(__file__).parents[1] / "data"


def load_from_bytes(contents):
    return torch.load(io.BytesIO(contents), weights_only=True)


def convert_to_current_keys(group):
    values = {key: value for key, value in group.items() if key not in ("params", "schuss")}
    if group["schuss"]["format"] == 2:  # Format 2 stores newer keys separately.
        return values | group["schuss"]["switched_off"][0]["values"]
    if values.get("adamw"):
        del values["adamw_lr"]  # Now expressed by lr_mult.
        values |= {key: values.pop(f"adamw_{key}") for key in ("betas", "eps")}
    return values


def assert_second_moment_is_widened(optimizer, setup, checkpoint):
    """Assert that `exp_avg_sq` is the checkpoint's, within half of int8's spacing of 1/16."""
    float32_optimizer = releases.build_optimizer(setup, state_dtype="float32")
    float32_optimizer.load_state_dict(checkpoint)
    for param, reference in zip(get_params(optimizer), get_params(float32_optimizer), strict=True):
        actual = optimizer.get_state(param)["exp_avg_sq"]
        expected = float32_optimizer.get_state(reference)["exp_avg_sq"]
        assert (actual - expected).norm() <= expected.norm() / 32


RELEASES = releases.load_records(DATA)
RECORD = {
    part: {
        name: saved
        for release_record in RELEASES.values()
        for name, saved in release_record[part].items()
    }
    for part in ("optimizers", "schedulers")
}
DISTRIBUTED = {
    f"{release}, {record['setup']}{', flattened' * record['flat']}": record
    for release, records in releases.load_records(DATA, ".distributed.xz").items()
    for record in records
}
REMOVED_NAMES = {"schuss.step_in_backward"}  # CHANGELOG.md has the upgrade step.
parametrize_releases = pytest.mark.parametrize("release", RELEASES)


@pytest.mark.parametrize("kind", ["checkpoint", "pickle"])
@pytest.mark.parametrize("setup", RECORD["optimizers"])
def test_a_saved_optimizer_loads_completely_and_continues_as_recorded(setup, kind):
    record = RECORD["optimizers"][setup]
    checkpoint = load_from_bytes(record["checkpoint"])
    if kind == "pickle":
        optimizer = pickle.loads(record["pickle"])
    else:
        optimizer = releases.build_optimizer(setup, lr=0.77)
        for param, weight in zip(get_params(optimizer), record["weights"], strict=True):
            param.detach().copy_(weight)
        optimizer.load_state_dict(checkpoint)
    assert optimizer.training == ("evaluation" not in setup)
    resaved = optimizer.state_dict()
    if setup == "Muon, int8":  # its momentum has become bfloat16, under the keys of the codes
        float32_optimizer = releases.build_optimizer(setup, state_dtype="float32")
        float32_optimizer.load_state_dict(checkpoint)
        (old,) = (e for e in checkpoint["state"].values() if "momentum_buffer_int8" in e)
        (values,) = (
            e["momentum_buffer"] for e in float32_optimizer.state.values() if "momentum_buffer" in e
        )
        old["momentum_buffer_int8"] = values.bfloat16()
        old["momentum_buffer_scale"] = torch.zeros_like(old["momentum_buffer_scale"])
    if setup == "AdEMAMix, int4":  # its second moment has become int8, under the keys of int4
        assert_second_moment_is_widened(optimizer, setup, checkpoint)
        for index, entry in resaved["state"].items():
            for key in entry.keys() & {"exp_avg_sq_int4", "exp_avg_sq_scale"}:
                checkpoint["state"][index][key] = entry[key]
    assert_identical(resaved["state"], checkpoint["state"])
    saved_groups = checkpoint["param_groups"]
    # From release 4 on, a record has the groups of the optimizer that was saved.
    expected_groups = record.get("groups") or map(convert_to_current_keys, saved_groups)
    for group, expected_group in zip(optimizer.param_groups, expected_groups, strict=True):
        assert expected_group.items() <= group.items()
    assert {group["schuss"]["skipped_steps"] for group in saved_groups} == {optimizer.skipped_steps}

    before, actual, expected = (
        torch.cat([weight.double().flatten() for weight in weights])
        for weights in (
            record["weights"],
            releases.run_training_steps(optimizer, range(3, 5)),
            record["next_weights"],
        )
    )
    # Rounding noise may differ between releases, and Muon's precision between processors.
    is_low_precision = record["weights"][0].itemsize == 2 or "int8" in setup or "Muon" in setup
    assert (actual - expected).norm() <= (0.1 if is_low_precision else 1e-4) * (
        expected - before
    ).norm()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "error:schuss")
@pytest.mark.parametrize("name", DISTRIBUTED)
def test_a_distributed_checkpoint_loads_completely_and_continues_as_recorded(
    name, tmp_path, monkeypatch
):
    record = DISTRIBUTED[name]
    final_weights = []
    setup = record["setup"]
    state = copy.deepcopy(record["state"])
    other_hyperparameters = dict(adamw_betas=(0.1, 0.2), adamw_eps=0.5) if "Muon" in setup else {}
    if "Muon, int" in setup:  # its momentum has become bfloat16
        state["1.weight"]["momentum_buffer"] = state["1.weight"]["momentum_buffer"].bfloat16()
    if "offloaded" in setup:  # A step count is float64 on an accelerator, and float32 on a CPU.
        for entry in state.values():
            entry["step"] = entry["step"].float()
    # In int4, the record's rounding noise uses 0.087 of the tolerance. Averaging over seeds removes
    # this run's noise.
    for seed in range(4 if setup == "AdamW, int4" else 1):
        monkeypatch.setattr(ParameterInfo, "seed", seed)
        model = distributed_records.build_model(setup)
        optimizer = distributed_records.build_optimizer(
            setup, model, lr=0.77, **other_hyperparameters
        )
        distributed_records.load_checkpoint(
            record["files"], tmp_path, model, optimizer, flat=record["flat"]
        )
        assert optimizer.training == ("evaluation" not in setup)
        assert_identical(gather_weights(model), record["weights"])
        assert_identical(distributed_records.get_full_state(model, optimizer), state)
        final_weights.append(distributed_records.run_training_steps(model, optimizer, range(3, 5)))

    actual = {
        key: torch.stack([weights[key] for weights in final_weights]).mean(0)
        for key in final_weights[0]
    }
    tolerance = 0.1 if ", int" in setup or "Muon" in setup else 1e-3
    assert_updates_close(actual, record["next_weights"], record["weights"], tolerance)
    states = (
        record["state"],
        distributed_records.get_full_state(model, optimizer),
        record["next_state"],
    )
    before, actual, expected = ({n: e["ema"] for n, e in s.items() if "ema" in e} for s in states)
    if expected:
        assert_updates_close(actual, expected, before, tolerance)


@pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")
@pytest.mark.parametrize("kind", ["checkpoint", "pickle"])
@pytest.mark.parametrize("name", RECORD["schedulers"])
def test_a_saved_scheduler_continues_as_recorded(name, kind):
    record = RECORD["schedulers"][name]
    if kind == "pickle":
        scheduler = pickle.loads(record["pickle"])
    else:
        scheduler = releases.build_scheduler(name)
        optimizer_state, scheduler_state = load_from_bytes(record["checkpoint"])
        scheduler.optimizer.load_state_dict(optimizer_state)
        scheduler.load_state_dict(scheduler_state)
    assert releases.run_scheduler_steps(scheduler, 4) == pytest.approx(
        record["next_values"], rel=1e-12
    )


@parametrize_releases
def test_pickles_of_classes_functions_and_values_open(release):
    public_objects = releases.get_public_objects()
    record = RELEASES[release]
    pickles = {name: data for name, data in record["names"].items() if name not in REMOVED_NAMES}
    assert {
        name: pickle.loads(data) for name, data in pickles.items()
    }.items() <= public_objects.items()
    state, report = pickle.loads(record["values"])
    assert state == schuss.State(nonnegative=True, when="momentum")
    assert "llvm" in str(report)


def test_a_new_process_opens_old_pickles_and_imports_only_what_it_uses():
    code = """if True:
        import pickle, sys, schuss
        assert [name for name in sys.modules if name.startswith("schuss")] == ["schuss"]
        state, report = pickle.load(sys.stdin.buffer)
        assert isinstance(state, schuss.State)
        assert schuss.optimizers.OPTIMIZERS_BY_NAME["lion"] is schuss.Lion
        from schuss import *
        assert not {"transformers", "lightning", "timm", "matplotlib"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", code], input=RELEASES["release_1"]["values"], check=True)
