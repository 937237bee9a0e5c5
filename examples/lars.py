"""Train a convolutional network on digits with LARS, in batches of two thirds of the data."""

import common
import torch
from torch import nn

import schuss

BASE_BATCH_SIZE = 256  # The batch size to which --lr refers.


def build_model():
    layers = []
    for in_channels, out_channels in ((1, 16), (16, 32)):
        convolution = nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 10))


def main(argv=None):
    parser = common.build_parser(__doc__, steps=60, lr=4.0)
    parser.add_argument("--batch-size", type=int, default=1024, help="images in a step")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    images, labels = (tensor.to(common.DEVICE) for tensor in common.load_digits())
    test_images, train_images = images[:256], images[256:]
    test_labels, train_labels = labels[:256], labels[256:]

    model = build_model().to(common.DEVICE)
    lr = args.lr * args.batch_size / BASE_BATCH_SIZE  # the linear scaling rule
    optimizer = schuss.LARS(model, lr=lr, momentum=0.9, weight_decay=5e-4, eta=1e-3)
    print(optimizer.report())
    schedule = schuss.schedules.polynomial(args.steps, power=2.0, warmup_steps=args.steps // 5)
    scheduler = schuss.Scheduler(optimizer, schedule)

    for _ in range(args.steps):
        batch = torch.randperm(len(train_images))[: args.batch_size]
        nn.functional.cross_entropy(model(train_images[batch]), train_labels[batch]).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    model.eval()
    with torch.no_grad():
        accuracy = (model(test_images).argmax(1) == test_labels).float().mean()
    print(f"test accuracy: {accuracy:.3f}")


if __name__ == "__main__":
    main()
