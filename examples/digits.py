"""Train a small network on scikit-learn's handwritten digits.

Its layers are ``tvmops.mul``. Its objective adds up a focal loss, a cross-entropy with smoothed labels, and a norm.

    pip install torch scikit-learn
    python examples/digits.py
"""

import torch
from sklearn.datasets import load_digits

import tvmops

CLASSES, HIDDEN, BATCH, HELD_OUT = 10, 64, 100, 297


def predict(images, first, second):
    """The logits of 8×8 images. `mul` flattens each image to a row."""
    return tvmops.mul(torch.tanh(tvmops.mul(images, first)), second)


def objective(images, labels, first, second):
    """A focal loss, a cross-entropy with smoothed labels, and a penalty on each hidden unit's weights."""
    logits = predict(images, first, second)
    smoothed = tvmops.label_smooth(torch.nn.functional.one_hot(labels, CLASSES), epsilon=0.1)
    return (
        tvmops.sigmoid_focal_loss(logits, labels, reduction="mean")
        + tvmops.sigmoid_cross_entropy_with_logits(logits, smoothed, reduction="mean")
        + 1e-3 * tvmops.p_norm(first, axis=0).sum()
    )


def train(objective, epochs=20):
    """The loss at every step, and the accuracy on held-out images."""
    digits, random = load_digits(), torch.Generator().manual_seed(0)
    order = torch.randperm(len(digits.target), generator=random)
    images, labels = torch.tensor(digits.images / 16, dtype=torch.float32)[order], torch.tensor(digits.target)[order]
    shapes = (64, HIDDEN), (HIDDEN, CLASSES)
    weights = [(0.1 * torch.randn(shape, generator=random)).requires_grad_() for shape in shapes]
    optimizer, losses = torch.optim.SGD(weights, lr=0.3, momentum=0.9), []
    for _ in range(epochs):
        for batch in torch.arange(HELD_OUT, len(labels)).split(BATCH):
            loss = objective(images[batch], labels[batch], *weights)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    with torch.no_grad():
        right = predict(images[:HELD_OUT], *weights).argmax(1) == labels[:HELD_OUT]
    return losses, right.float().mean().item()


if __name__ == "__main__":
    losses, accuracy = train(objective)
    for step in range(0, len(losses), 30):
        print(f"step {step:3}  loss {losses[step]:.4f}")
    print(f"held-out accuracy {accuracy:.1%}")
