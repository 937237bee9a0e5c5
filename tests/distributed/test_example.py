"""The example and the recipes of docs/distributed.md."""

import os
import re
import runpy
import subprocess
import sys

import pytest
import torch

from support.pages import ROOT, execute_sources, read_code_blocks
from support.shards import gather_full_tensor, gather_weights
from support.world import ENVIRONMENT, is_identical_on_all_ranks, run_on_ranks

pytestmark = pytest.mark.slow

EXAMPLE = str(ROOT / "examples" / "fsdp_resume.py")


@pytest.mark.timeout(240)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_killed_sharded_run_resumes_in_one_process(tmp_path, capsys):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command += ["--local-addr", "127.0.0.1", EXAMPLE, "--steps", "100000", "--save-every", "10"]
    with (
        open(tmp_path / "errors", "w") as errors,
        subprocess.Popen(
            command,
            cwd=tmp_path,
            env=os.environ | ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as torchrun,
    ):
        try:
            reached_step_20 = any(line.startswith("step 20:") for line in torchrun.stdout)
        finally:
            torchrun.terminate()  # torchrun forwards the signal to the ranks.
    assert reached_step_20, (tmp_path / "errors").read_text()

    example = runpy.run_path(EXAMPLE)
    directory = tmp_path / "runs" / "fsdp"
    last_step = int(example["find_last_checkpoint"](directory).name.removeprefix("step-"))
    # Simulate a crash during a save.
    (directory / f"step-{last_step + 10:09}").mkdir(exist_ok=True)
    outputs = []
    for run_directory in (directory, tmp_path / "unbroken"):
        example["main"](["--steps", str(last_step + 10), "--output-directory", str(run_directory)])
        outputs.append(capsys.readouterr().out)
    assert outputs[0].startswith(f"resumed after step {last_step}, with a world size of 1")
    resumed, uninterrupted = (float(re.search(r"loss ([\d.]+)", text)[1]) for text in outputs)
    assert resumed == pytest.approx(uninterrupted, abs=2e-3)
    assert resumed < 3.5  # The initial loss exceeds 5.5.


@run_on_ranks(2)
def test_documented_recipes_train_and_resume(tmp_path):
    page = "distributed.md"
    sharding, checkpoint, zero = read_code_blocks(page)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        namespace = execute_sources([sharding, checkpoint, "first = model, optimizer", zero], page)

    (model, optimizer) = namespace["first"]
    initial_weights = gather_weights(namespace["build_model"]())
    torch.testing.assert_close(
        gather_weights(namespace["unsharded_model"]), gather_weights(model), rtol=0, atol=0
    )
    saved = optimizer.state_dict()
    loaded = namespace["resumed"].state_dict()
    assert loaded["param_groups"] == saved["param_groups"]
    state = {
        i: {k: gather_full_tensor(v) for k, v in entry.items()}
        for i, entry in saved["state"].items()
    }
    torch.testing.assert_close(loaded["state"], state, rtol=0, atol=0)
    for trained in (model, namespace["model"].module):
        assert not torch.equal(
            gather_weights(trained)["0.linear1.weight"], initial_weights["0.linear1.weight"]
        )
    assert all(map(is_identical_on_all_ranks, namespace["model"].parameters()))
