"""Train a sparse embedding table with SparseAdam and a dense head with AdamW, in one optimizer.

The model predicts the next byte of a text from the hashed n-grams that precede it.
"""

import common
import torch
from torch import nn

import schuss

BUCKET_COUNT = 100_003  # The number of rows in the table.
CONTEXT_LENGTH = 3


class NgramModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.EmbeddingBag(BUCKET_COUNT, 32, mode="sum", sparse=True)
        self.head = nn.Linear(32, 256)
        nn.init.normal_(self.table.weight, std=0.02)

    def forward(self, contexts):
        """Return the logits for the byte that follows each row of `contexts`."""
        digit_values = 256 ** torch.arange(CONTEXT_LENGTH, device=contexts.device)
        ngram_ids = (contexts.flip(1) * digit_values).cumsum(1)  # the last 1, 2 and 3 bytes
        return self.head(self.table(ngram_ids % BUCKET_COUNT))


def compute_loss(model, windows):
    return nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1])


def main(argv=None):
    parser = common.build_parser(__doc__, steps=200, lr=0.02, output_directory="runs/sparse")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    text = torch.tensor(list(common.MANUAL_TEXT.encode()), device=common.DEVICE)
    windows = text.unfold(0, CONTEXT_LENGTH + 1, 1)
    validation_windows, train_windows = windows[:2000], windows[2000:]

    model = NgramModel().to(common.DEVICE)
    optimizer = schuss.AdamW(
        model,
        lr=args.lr,
        max_grad_norm=1.0,  # One norm over the sparse and the dense gradients.
        overrides={"table.weight": {"algorithm": "sparseadam"}},
    )
    print(optimizer.report())
    scheduler = schuss.Scheduler(optimizer, schuss.schedules.linear(args.steps))

    print(f"loss before: {compute_loss(model, validation_windows).item():.4f}")
    for _ in range(args.steps):
        compute_loss(model, common.sample_batch(train_windows, 256)).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    print(f"loss after: {compute_loss(model, validation_windows).item():.4f}")

    args.output_directory.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), args.output_directory / "model.pt")


if __name__ == "__main__":
    main()
