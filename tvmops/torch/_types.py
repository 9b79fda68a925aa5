"""The types that the replacements' originals give."""

from __future__ import annotations

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)


def promoted(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """The type of a sum of the two. The usual case spares a trip through PyTorch's dispatcher."""
    return first if first == second else torch.promote_types(first, second)


def loss_type(logits: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The type of a loss that has `dtype` outside autocast."""
    is_cast = dtype in HALVES and not logits.is_meta and torch.is_autocast_enabled("cpu" if logits.is_cpu else "cuda")
    return torch.float32 if is_cast else dtype


def widened(logits: Tensor, dtype: torch.dtype, reduction: str) -> Tensor:
    """`logits`, copied only where their own type would give a loss that is coarser than `dtype`."""
    if logits.dtype == dtype or not logits.is_floating_point():
        return logits
    is_coarser = dtype == torch.float64 or (dtype == torch.float32 and reduction == "none" and logits.dtype in HALVES)
    return logits.to(dtype) if is_coarser else logits


def as_type(loss: Tensor, dtype: torch.dtype) -> Tensor:
    """`loss` as `dtype`, if that is a float type."""
    return loss if loss.dtype == dtype or not dtype.is_floating_point else loss.type(dtype)
