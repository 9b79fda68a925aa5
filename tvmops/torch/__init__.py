"""PyTorch Modules, replacements for the functions of other libraries, and `patch`, which puts those in place.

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
from tvmops.torch._patch import patch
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
    "patch",
    "transformers",
    "vision",
]
