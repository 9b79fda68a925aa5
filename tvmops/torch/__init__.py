"""PyTorch Modules, and replacements for the functions of other libraries.

Importing this also registers ``torch.ops.tvmops``, which a program saved by ``torch.export`` needs.
"""

from tvmops.torch import functional, mmcv, mmdet, transformers, vision
from tvmops.torch._modules import (
    LinearCrossEntropyLoss,
    SigmoidCrossEntropyLoss,
    SigmoidFocalLoss,
    SoftmaxCrossEntropyLoss,
    SoftmaxFocalLoss,
)
from tvmops.tracing import torch_ops as _torch_ops  # noqa: F401

__all__ = [
    "LinearCrossEntropyLoss",
    "SigmoidCrossEntropyLoss",
    "SigmoidFocalLoss",
    "SoftmaxCrossEntropyLoss",
    "SoftmaxFocalLoss",
    "functional",
    "mmcv",
    "mmdet",
    "transformers",
    "vision",
]
