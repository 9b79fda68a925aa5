"""What the replacements share: the types that their originals give, and channels-last inputs."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

_HALVES = (torch.float16, torch.bfloat16)


def promoted(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """The type of a sum of the two. The usual case spares a trip through PyTorch's dispatcher."""
    return first if first == second else torch.promote_types(first, second)


def loss_type(logits: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The type of a loss that has `dtype` outside autocast."""
    return (
        torch.float32 if dtype in _HALVES and torch.is_autocast_enabled("cpu" if logits.is_cpu else "cuda") else dtype
    )


def widened(logits: Tensor, dtype: torch.dtype, reduction: str) -> Tensor:
    """`logits`, copied only where their own type would give a loss that is coarser than `dtype`."""
    if logits.dtype == dtype or not logits.is_floating_point():
        return logits
    is_coarser = dtype == torch.float64 or (dtype == torch.float32 and reduction == "none" and logits.dtype in _HALVES)
    return logits.to(dtype) if is_coarser else logits


def as_type(loss: Tensor, dtype: torch.dtype) -> Tensor:
    """`loss` as `dtype`, if that is a float type."""
    return loss if loss.dtype == dtype or not dtype.is_floating_point else loss.type(dtype)


def is_channels_last(x: Tensor) -> bool:
    """Whether `x` is read in place only once its second axis is moved to the end."""
    return x.dim() > 2 and not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def with_channels_last(loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, labels: Tensor) -> Tensor:
    """An elementwise `loss` of such logits, and of labels of their shape."""
    result = loss(logits.movedim(1, -1), labels.movedim(1, -1))
    return result.movedim(-1, 1) if result.dim() else result
