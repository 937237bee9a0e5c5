"""Steps under threads, forks and SIGINT, and on a machine without a compiler."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import schuss
from schuss.runtime.plan import StepPlan

from support.cases import (
    assert_identical,
    clone_weights,
    get_case,
    make_optimizer_class,
    make_weights,
    run_steps,
    take_snapshot,
)

START_METHODS = set(multiprocessing.get_all_start_methods())  # Windows cannot fork.


def test_concurrent_optimizers_match_sequential_ones(long_run_backend):
    def train(name, params):
        optimizer = get_case(name).build(params, backend=long_run_backend, l1=0.01, cautious=True)
        run_steps(optimizer, steps=10)
        return take_snapshot(optimizer)

    names = ["LAMB", "LAMB", "LARS"]
    params = make_weights((300, 300), (7,))
    with ThreadPoolExecutor(3) as pool:
        concurrent_results = list(pool.map(train, names, [clone_weights(params) for _ in names]))
    assert_identical(concurrent_results, [train(name, clone_weights(params)) for name in names])


def run_worker_step(optimizer, grad):
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = grad
    optimizer.step()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & START_METHODS))
def test_a_worker_steps_weights_in_shared_memory(method):
    params = [torch.randn(500, 500).share_memory_().requires_grad_()]
    optimizer = schuss.Lion(params)
    reference = schuss.Lion(clone_weights(params))
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)  # Start a thread pool, which does not survive a fork.
    try:
        run_steps(optimizer, reference, steps=1)
        worker = multiprocessing.get_context(method).Process(
            target=run_worker_step, args=(optimizer, params[0].grad)
        )
        worker.start()
        worker.join(120)
        worker.kill()
    finally:
        torch.set_num_threads(thread_count)
    reference.step()
    assert worker.exitcode == 0
    assert_identical(params, reference.param_groups[0]["params"])


def send_step_counts(optimizer, sender):
    sender.send([entry["step"].item() for entry in optimizer.state_dict()["state"].values()])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", sorted({"fork"} & START_METHODS))
def test_fork_waits_for_a_running_step_and_the_child_can_save(method):
    in_step, (receiver, sender) = threading.Event(), multiprocessing.Pipe()

    def clone_slowly(g):
        in_step.set()
        time.sleep(0.3)
        run_steps(schuss.SGD(make_weights((3,))), steps=1)  # This acquires other locks.
        return g.clone()

    def rule(w, g, *, lr, step):
        return schuss.Update(lr / step * schuss.call(clone_slowly, g, like=g))

    optimizer = make_optimizer_class(rule)(make_weights((3,)))
    child = multiprocessing.get_context(method).Process(
        target=send_step_counts, args=(optimizer, sender)
    )
    with ThreadPoolExecutor(1) as pool:
        step_future = pool.submit(run_steps, optimizer, steps=1)
        assert in_step.wait(60)
        child.start()
        try:
            assert receiver.poll(20)
        finally:
            child.kill()
        step_future.result()
    assert receiver.recv() == [1]


MINIMAL_ENVIRONMENT_SCRIPT = """
import sys, warnings
import torch, schuss
assert not {"llvmlite", "triton", "matplotlib"} & sys.modules.keys()
warnings.simplefilter("error")
param = torch.zeros(9, requires_grad=True)
param.grad = torch.ones(9)
optimizer = schuss.Lion([param], lr=0.5)
optimizer.step()
print(optimizer.report().rows[0].backend, param[8].item())
"""


@pytest.mark.slow
def test_no_compiler_and_no_home_are_needed(tmp_path):
    environment = {"PATH": "", "HOME": str(tmp_path / "absent"), "PYTHONDONTWRITEBYTECODE": "1"}
    inherited_keys = (
        "PYTHONPATH",
        "LD_LIBRARY_PATH",
        "SYSTEMROOT",
        "KMP_AFFINITY",
    )  # torch needs these.
    environment |= {key: os.environ[key] for key in inherited_keys if key in os.environ}
    process = subprocess.run(
        [sys.executable, "-c", MINIMAL_ENVIRONMENT_SCRIPT],
        env=environment,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.stdout == "llvm -0.5\n", process.stderr
    assert list(tmp_path.iterdir()) == []


def test_sigint_is_deferred_until_the_step_ends(monkeypatch):
    params = make_weights()
    optimizer = schuss.LAMB(params)
    reference = schuss.LAMB(clone_weights(params))
    run_steps(reference, steps=1)
    commit = StepPlan.commit_state
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def commit_after_sigint(self, state):
        signal.raise_signal(signal.SIGINT)
        commit(self, state)

    monkeypatch.setattr(StepPlan, "commit_state", commit_after_sigint)
    with pytest.raises(KeyboardInterrupt):
        run_steps(optimizer, steps=1)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert_identical(take_snapshot(optimizer), take_snapshot(reference))
