"""Takes an optimizer through a saved checkpoint."""

import io

import torch

from support.cases import assert_identical, clone_weights, run_steps, take_snapshot


def save_and_load(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_resumes(case, params, **options):
    """Assert that a run resumed from a checkpoint equals the uninterrupted run exactly."""
    uninterrupted = case.build(params, **options)
    run_steps(uninterrupted, steps=2)
    constructor_options = {
        key: options[key] for key in ("backend", "state_dtype") if key in options
    }
    resumed = case.build(clone_weights(params), lr=0.77, **constructor_options)
    resumed.load_state_dict(save_and_load(uninterrupted.state_dict()))
    run_steps(uninterrupted, resumed, steps=2, seed=5)
    assert_identical(take_snapshot(resumed), take_snapshot(uninterrupted))
