"""A Module for each loss. It takes its function's options, and like PyTorch's own it averages by default."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

import tvmops


class _Loss(torch.nn.Module):  # type: ignore[misc]
    """Options are attributes, so they may be changed between steps. Weights are buffers, which follow ``to``."""

    def __init__(self, weights: dict[str, Any], **options: Any) -> None:
        super().__init__()
        self._names = (*options, *weights)
        for name, value in options.items():
            setattr(self, name, value)
        for name, value in weights.items():
            if isinstance(value, int | float):
                setattr(self, name, value)
            else:
                # Through NumPy, a list keeps every digit.
                is_ready = value is None or isinstance(value, Tensor)
                self.register_buffer(name, value if is_ready else torch.tensor(np.asarray(value)))

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._names if name not in self._buffers)


class SigmoidFocalLoss(_Loss):
    """`tvmops.sigmoid_focal_loss`."""

    def __init__(
        self,
        *,
        gamma: float = 2.0,
        alpha: float | None = 0.25,
        weight: Any = None,
        ignore_index: int | None = -100,
        negative_labels: str | None = None,
        label_kind: str | None = None,
        reduction: str = "mean",
    ) -> None:
        labels = {"ignore_index": ignore_index, "negative_labels": negative_labels, "label_kind": label_kind}
        super().__init__({"weight": weight}, gamma=gamma, alpha=alpha, **labels, reduction=reduction)

    def forward(self, logits: Tensor, labels: Tensor, *, sample_weight: Any = None, normalizer: Any = None) -> Tensor:
        return tvmops.sigmoid_focal_loss(
            logits, labels, sample_weight=sample_weight, normalizer=normalizer, **self._options()
        )


class SigmoidCrossEntropyLoss(_Loss):
    """`tvmops.sigmoid_cross_entropy_with_logits`."""

    def __init__(
        self,
        *,
        pos_weight: Any = None,
        ignore_index: int | None = -100,
        negative_labels: str | None = None,
        label_kind: str | None = None,
        normalize: bool = False,
        reduction: str = "mean",
    ) -> None:
        labels = {"ignore_index": ignore_index, "negative_labels": negative_labels, "label_kind": label_kind}
        super().__init__({"pos_weight": pos_weight}, **labels, normalize=normalize, reduction=reduction)

    def forward(self, logits: Tensor, labels: Tensor, *, sample_weight: Any = None, normalizer: Any = None) -> Tensor:
        return tvmops.sigmoid_cross_entropy_with_logits(
            logits, labels, sample_weight=sample_weight, normalizer=normalizer, **self._options()
        )


class SoftmaxCrossEntropyLoss(_Loss):
    """`tvmops.softmax_cross_entropy`."""

    def __init__(
        self,
        *,
        axis: int = -1,
        label_smoothing: float = 0.0,
        weight: Any = None,
        ignore_index: int | None = -100,
        negative_labels: str | None = None,
        reduction: str = "mean",
    ) -> None:
        labels = {"ignore_index": ignore_index, "negative_labels": negative_labels}
        super().__init__({"weight": weight}, axis=axis, label_smoothing=label_smoothing, **labels, reduction=reduction)

    def forward(self, logits: Tensor, labels: Tensor, *, sample_weight: Any = None, normalizer: Any = None) -> Tensor:
        return tvmops.softmax_cross_entropy(
            logits, labels, sample_weight=sample_weight, normalizer=normalizer, **self._options()
        )


class SoftmaxFocalLoss(_Loss):
    """`tvmops.softmax_focal_loss`."""

    def __init__(
        self,
        *,
        gamma: float = 2.0,
        alpha: float | None = 0.25,
        weight: Any = None,
        ignore_index: int | None = -100,
        negative_labels: str | None = None,
        reduction: str = "mean",
    ) -> None:
        labels = {"ignore_index": ignore_index, "negative_labels": negative_labels}
        super().__init__({"weight": weight}, gamma=gamma, alpha=alpha, **labels, reduction=reduction)

    def forward(self, logits: Tensor, labels: Tensor, *, sample_weight: Any = None, normalizer: Any = None) -> Tensor:
        return tvmops.softmax_focal_loss(
            logits, labels, sample_weight=sample_weight, normalizer=normalizer, **self._options()
        )


class LinearCrossEntropyLoss(_Loss):
    """`tvmops.linear_cross_entropy`. The head's parameters stay in the model, where they may be tied to others."""

    def __init__(
        self,
        *,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        weight: Any = None,
        ignore_index: int | None = -100,
        reduction: str = "mean",
    ) -> None:
        logits = {"logit_scale": logit_scale, "softcap": softcap, "label_smoothing": label_smoothing, "z_loss": z_loss}
        super().__init__({"weight": weight}, **logits, ignore_index=ignore_index, reduction=reduction)

    def forward(
        self,
        x: Tensor,
        w: Tensor,
        labels: Tensor,
        *,
        bias: Any = None,
        sample_weight: Any = None,
        normalizer: Any = None,
    ) -> Tensor:
        return tvmops.linear_cross_entropy(
            x, w, labels, bias=bias, sample_weight=sample_weight, normalizer=normalizer, **self._options()
        )
