"""Train RetinaNet's classification head on generated images, with the stock focal loss and with the drop-in.

The only difference between the two runs is which ``sigmoid_focal_loss`` they call.
"""

import argparse
import math
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

from tvmops.torch.vision import sigmoid_focal_loss

CLASSES, ANCHORS, STRIDES = 80, 9, (8, 16, 32, 64, 128)
#: The nine anchors' widths and heights, in strides: three sizes in three proportions.
SHAPES = torch.tensor([(4 * 2 ** (n / 3) * r, 4 * 2 ** (n / 3) / r) for n in range(3) for r in (0.5**0.5, 1, 2**0.5)])


def stock_focal_loss(inputs, targets, alpha=0.25, gamma=2, reduction="sum"):
    """The usual formula, in separate PyTorch operations."""
    error = torch.lerp(inputs.sigmoid(), (-inputs).sigmoid(), targets)
    balance = (1 - alpha) + (2 * alpha - 1) * targets
    loss = balance * error**gamma * F.binary_cross_entropy_with_logits(inputs, targets, reduction="none")
    return getattr(loss, reduction)()


class Detector(nn.Module):
    """A small pyramid, and one tower of four convolutions that scores every anchor of every level."""

    def __init__(self, channels):
        super().__init__()
        self.levels = nn.ModuleList(
            [nn.Conv2d(3, channels, 8, 8), *(nn.Conv2d(channels, channels, 3, 2, 1) for _ in STRIDES[1:])]
        )
        layers = [(nn.Conv2d(channels, channels, 3, padding=1), nn.GroupNorm(4, channels), nn.ReLU()) for _ in range(4)]
        self.tower = nn.Sequential(*sum(layers, ()), nn.Conv2d(channels, ANCHORS * CLASSES, 3, padding=1))
        # Every anchor starts at a probability of 1%, so that the background does not swamp the first steps.
        nn.init.normal_(self.tower[-1].weight, std=0.01)
        nn.init.constant_(self.tower[-1].bias, -math.log(99))

    def forward(self, features):
        scores = []
        for level in self.levels:
            features = level(features).relu()
            scores.append(self.tower(features).permute(0, 2, 3, 1).reshape(len(features), -1, CLASSES))
        return torch.cat(scores, 1)


def anchors(size):
    """The corners of every anchor, in the order of the scores."""
    found = []
    for stride in STRIDES:
        middles = (torch.arange(math.ceil(size / stride)) + 0.5) * stride
        centres, halves = torch.cartesian_prod(middles, middles)[:, None], SHAPES * stride / 2
        found.append(torch.cat([centres - halves, centres + halves], 2).flatten(0, 1))
    return torch.cat(found)


def picture(size, boxes):
    """Noise with a red, a green and a blue rectangle, each a class, and the one-hot targets of the anchors on them."""
    image, targets = 0.1 * torch.randn(3, size, size), torch.zeros(len(boxes), CLASSES)
    for kind, colour in enumerate(torch.eye(3)):
        sides = torch.randint(size // 4, size // 2, (2,))
        low = (torch.rand(2) * (size - sides)).long()
        high = low + sides
        image[:, low[0] : high[0], low[1] : high[1]] = colour[:, None, None]
        shared = (torch.minimum(boxes[:, 2:], high) - torch.maximum(boxes[:, :2], low)).clamp(min=0).prod(1)
        covered = (boxes[:, 2:] - boxes[:, :2]).prod(1) + sides.prod() - shared
        targets[shared > 0.5 * covered, kind] = 1
    return image, targets


def train(focal_loss, steps, size, channels):
    """The loss and the seconds of each step."""
    torch.manual_seed(0)
    model, boxes = Detector(channels).to(memory_format=torch.channels_last), anchors(size)
    optimizer = torch.optim.AdamW(model.parameters(), 0.001)
    for _ in range(steps):
        images, targets = map(torch.stack, zip(*(picture(size, boxes) for _ in range(2)), strict=True))
        positives, start = max(targets.sum().item(), 1), time.perf_counter()
        optimizer.zero_grad()
        loss = focal_loss(model(images), targets, reduction="sum") / positives
        loss.backward()
        optimizer.step()
        yield loss.item(), time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--size", type=int, default=256, help="the side of an image")
    parser.add_argument("--channels", type=int, default=64, help="RetinaNet has 256")
    runs = [list(train(loss, **vars(parser.parse_args()))) for loss in (stock_focal_loss, sigmoid_focal_loss)]
    print("step    stock   tvmops")
    for step, ((stock, _), (ours, _)) in enumerate(zip(*runs, strict=True)):
        print(f"{step:4} {stock:8.5f} {ours:8.5f}")
    print("  ms", *(f"{1000 * statistics.median(seconds for _, seconds in run):8.1f}" for run in runs))
