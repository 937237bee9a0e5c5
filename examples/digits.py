"""Train a small ConvNeXt on scikit-learn's digits, with Lion, layer decay and clipping.

    pip install ".[demo]" && python examples/digits.py

The images are the UCI optical digits of E. Alpaydin and C. Kaynak.
"""

import argparse
import copy
import statistics
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from tqdm import trange

import schuss

BATCH_SIZE = 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise_conv = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.gamma = nn.Parameter(torch.full((width,), 0.5))

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.depthwise_conv(x).permute(0, 2, 3, 1))
        return x + (self.gamma * self.down(F.gelu(self.up(y)))).permute(0, 3, 1, 2)


class ConvNeXt(nn.Module):
    def __init__(self, width: int = 96, depth: int = 4) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, width, 4, stride=2, padding=1)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.stem(images)).mean((2, 3))))


def measure_step_times(model: nn.Module) -> dict[str, float]:
    """Return each optimizer's median seconds per step, timed on copies of `model`."""
    builders = {
        "schuss.Lion": schuss.Lion,
        "schuss.AdamW": schuss.AdamW,
        "torch.optim.AdamW, fused": lambda params: torch.optim.AdamW(params, fused=True),
        "torch.optim.AdamW": torch.optim.AdamW,
    }
    optimizers = {}
    for name, build in builders.items():
        params = list(copy.deepcopy(model).parameters())
        for param in params:
            param.grad = torch.randn_like(param)
        optimizers[name] = build(params)
    times: dict[str, list[float]] = {name: [] for name in optimizers}
    for _ in range(200):
        for name, optimizer in optimizers.items():
            start = time.perf_counter()
            optimizer.step()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default=Path("runs/demo.png"))
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    digits = load_digits()
    images = (digits.images[:, None] / 8 - 1).astype("float32")
    split = train_test_split(
        images, digits.target, test_size=0.25, stratify=digits.target, random_state=0
    )
    train_x, test_x, train_y, test_y = map(torch.from_numpy, split)

    model = ConvNeXt()
    # The explicit backend turns a fallback into an error. Omit it in your own code.
    optimizer = schuss.Lion(
        model, lr=5e-4, weight_decay=0.5, layer_decay=0.9, max_grad_norm=1.0, backend="llvm"
    )
    scheduler = schuss.Scheduler(
        optimizer, schuss.schedules.cosine(args.steps, warmup_steps=args.steps // 10)
    )

    losses = []
    for step in (progress := trange(args.steps, desc="training", mininterval=0.5)):
        batch = torch.randint(len(train_x), (BATCH_SIZE,))
        noisy_images = train_x[batch] + 0.2 * torch.randn(BATCH_SIZE, 1, 8, 8)
        loss = F.cross_entropy(model(noisy_images), train_y[batch], label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == args.steps // 10:
            report = optimizer.report()
        scheduler.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)

    print(f"\nThe groups, at the end of warm-up:\n{report}\n")
    with torch.no_grad():
        accuracy = (model(test_x).argmax(1) == test_y).float().mean()
    print(f"Accuracy on {len(test_x)} held-out images: {accuracy:.1%}\n\nOne step on this model:")
    for name, seconds in measure_step_times(model).items():
        print(f"  {name:26}{1e3 * seconds:6.2f} ms")

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    loss_axes, lr_axes = figure.subplots(1, 2)
    loss_axes.plot(losses, linewidth=0.8)
    loss_axes.set(
        xlabel="step", ylabel="training loss (smoothed labels)", title=f"{accuracy:.1%} held out"
    )
    schuss.plot(scheduler, args.steps, ax=lr_axes)
    args.picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.picture, dpi=90)
    print(f"\nLoss and learning rates: {args.picture}")


if __name__ == "__main__":
    main()
