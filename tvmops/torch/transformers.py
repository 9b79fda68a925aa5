"""In place of ``transformers.loss.loss_utils``: set ``model.loss_function = ForCausalLMLoss``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import tvmops
from tvmops.torch._tensors import as_type

__all__ = ["ForCausalLMLoss"]


def ForCausalLMLoss(
    logits: Tensor,
    labels: Tensor | None,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """The float32 cross-entropy of each next token, averaged or divided by `num_items_in_batch`.

    The logits are read in their own type. `kwargs` are a model's other arguments, which it passes on to any loss.
    """
    if shift_labels is None:
        shift_labels = torch.constant_pad_nd(labels, (-1, 1), ignore_index)
    if logits.shape != (*shift_labels.shape, vocab_size):
        logits, shift_labels = logits.reshape(-1, vocab_size), shift_labels.reshape(-1)
    if not logits.is_cpu or not shift_labels.is_cpu:
        shift_labels = shift_labels.to(logits.device)
    is_tensor = isinstance(num_items_in_batch, Tensor)
    count: Any = num_items_in_batch
    loss = tvmops.softmax_cross_entropy(
        logits,
        shift_labels,
        ignore_index=ignore_index,
        reduction="mean",
        normalizer=count.to(logits.device) if is_tensor and not count.is_cpu else count,
    )
    return as_type(loss.reshape(count.shape) if is_tensor and count.dim() else loss, torch.float32)
