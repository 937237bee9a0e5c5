"""Plots docs/images/ratios.png: update ratios at a good and an excessive learning rate.

python -m benchmarks.studies.ratios
"""

import torch
from matplotlib.figure import Figure

import schuss
from benchmarks.text import ByteTransformer, Corpus

STEPS = 200
LEARNING_RATES = (0.003, 0.3)


def main() -> None:
    corpus = Corpus()
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, lr in zip(figure.subplots(1, 2), LEARNING_RATES, strict=True):
        torch.manual_seed(0)
        model = ByteTransformer(depth=3)
        history = []
        optimizer = schuss.AdamW(model, lr=lr, track_stats=True)
        scheduler = schuss.Scheduler(optimizer, schuss.schedules.constant(warmup_steps=40))
        for _, batch in zip(range(STEPS), corpus.iter_batches(seed=0), strict=False):
            optimizer.zero_grad()
            model.compute_loss(batch).backward()
            optimizer.step()
            scheduler.step()
            history.append(optimizer.stats())
        schuss.plot(history, ax=axes)
        axes.collections[0].set_clim(1e-4, 0.3)  # one scale for both
        axes.set_title(f"lr {lr}: validation loss {corpus.compute_validation_loss(model):.2f}")
    figure.savefig("docs/images/ratios.png", dpi=90)


if __name__ == "__main__":
    main()
