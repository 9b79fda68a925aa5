"""Give a loss the type that the function it replaces would."""

from __future__ import annotations

import torch
from torch import Tensor

_HALVES = (torch.float16, torch.bfloat16)


def loss_type(logits: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The type of a loss that has `dtype` outside autocast."""
    return torch.float32 if dtype in _HALVES and torch.is_autocast_enabled(logits.device.type) else dtype


def widened(logits: Tensor, dtype: torch.dtype, reduction: str) -> Tensor:
    """`logits`, copied only where their own type would give a loss that is coarser than `dtype`."""
    if logits.dtype == dtype or not logits.is_floating_point():
        return logits
    is_coarser = dtype == torch.float64 or (dtype == torch.float32 and reduction == "none" and logits.dtype in _HALVES)
    return logits.to(dtype) if is_coarser else logits


def as_type(loss: Tensor, dtype: torch.dtype) -> Tensor:
    """`loss` as `dtype`, if that is a float type."""
    return loss if loss.dtype == dtype or not dtype.is_floating_point else loss.to(dtype)
