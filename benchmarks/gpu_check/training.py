"""Trains a small transformer with torch's AdamW and schuss's, and compares the loss curves."""

import itertools
import sys

import torch

import schuss
from benchmarks.gpu_check.failures import FailureCollector, require_triton
from benchmarks.gpu_check.report import format_header, format_row
from benchmarks.text import ByteTransformer, Corpus

HYPERPARAMETERS = dict(lr=3e-3, weight_decay=0.1)
INTERVAL_COUNT = 5
# The weights' dtype, the options, and the tolerance relative to torch's loss curve.
RUNS = {
    "schuss, float32": (torch.float32, {}, 0.01),
    "schuss, bfloat16, int8 state": (torch.bfloat16, dict(state_dtype="int8"), 0.03),
}


def compute_loss_curve(
    device: torch.device, steps: int, dtype: torch.dtype, options: dict[str, str] | None
) -> torch.Tensor:
    """Return the mean loss in each interval of a run. `options=None` selects torch's AdamW."""
    torch.manual_seed(0)
    model = ByteTransformer() if device.type == "cuda" else ByteTransformer(16, 0)
    params = list(model.to(device, dtype).parameters())
    if options is None:
        optimizer = torch.optim.AdamW(params, **HYPERPARAMETERS)
    else:
        # On a GPU, "auto" also exercises the kernel verification that users get by default.
        backend = "auto" if device.type == "cuda" else "triton"
        optimizer = schuss.AdamW(
            params, **HYPERPARAMETERS, **options, max_grad_norm=1.0, backend=backend
        )
    scheduler = schuss.Scheduler(
        optimizer, schuss.schedules.cosine(steps, warmup_steps=steps // 20)
    )
    losses = []
    for batch in itertools.islice(Corpus().iter_batches(seed=0, size=32), steps):
        windows = batch.to(device)
        logits = model(windows[:, :-1]).float()
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        if options is None:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.detach())
    if options is not None:
        require_triton(optimizer)
    return torch.stack(losses).view(INTERVAL_COUNT, -1).mean(1).cpu()


def main(device: torch.device) -> None:
    steps = 300 if device.type == "cuda" else INTERVAL_COUNT
    failures = FailureCollector()
    print(f"Mean loss of AdamW with clipping and a cosine schedule, in {steps} steps on text.\n")
    interval_labels = [
        f"to step {steps * (index + 1) // INTERVAL_COUNT}" for index in range(INTERVAL_COUNT)
    ]
    print(format_header("run", *interval_labels, "largest relative gap", "at most"))
    expected = compute_loss_curve(device, steps, torch.float32, None)
    print(format_row("torch, float32", *(f"{loss:.4f}" for loss in expected), "", ""))
    for name, (dtype, options, tolerance) in RUNS.items():
        with failures.capture_failure(name):
            actual = compute_loss_curve(device, steps, dtype, options)
            deviation = (actual / expected - 1).abs().max().item()
            cells = [f"{loss:.4f}" for loss in actual]
            print(
                format_row(
                    name,
                    *cells,
                    f"{deviation:.1e}",
                    failures.check_limit(name, deviation, tolerance),
                )
            )
    failures.exit()


if __name__ == "__main__":
    main(torch.device(sys.argv[1]))
