"""In place of ``transformers.loss.loss_utils``: set ``model.loss_function = ForCausalLMLoss``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import tvmops
from tvmops.arrays import validate
from tvmops.torch import _errors
from tvmops.torch._errors import with_original_errors
from tvmops.torch._types import as_type, promoted

__all__ = ["ForCausalLMLoss"]


def _shifted(labels: Tensor | None, ignore_index: int) -> Tensor:
    if labels is None:
        raise validate.bad_type("ForCausalLMLoss", "labels", "is None", "a tensor, unless shift_labels is given")
    if type(ignore_index) is not int:
        ignore_index = validate.integer("ForCausalLMLoss", "ignore_index", ignore_index)
    if not labels.dtype.is_signed and ignore_index < 0:
        raise validate.bad_type("ForCausalLMLoss", "labels", f"holds {labels.dtype}", "a type that holds ignore_index")
    if not labels.dim():
        raise validate.bad_value("ForCausalLMLoss", "labels", "has no axes", "a last axis of tokens")
    return torch.constant_pad_nd(labels, (-1, 1), ignore_index) if labels.numel() else labels


def _rows(logits: Tensor, vocab_size: int) -> Tensor:
    if not isinstance(vocab_size, int | torch.SymInt):
        vocab_size = validate.integer("ForCausalLMLoss", "vocab_size", vocab_size)
    if vocab_size < 1 or logits.numel() % vocab_size:
        expected = f"the length of a row of logits {tuple(logits.shape)}"
        raise validate.bad_value("ForCausalLMLoss", "vocab_size", f"is {vocab_size}", expected)
    return logits.reshape(-1, vocab_size)


@with_original_errors(_errors.of_transformers)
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
    if hasattr(type(logits), "cross_entropy"):
        # `patch` has put these logits off, and it follows the original's steps.
        from transformers.loss.loss_utils import ForCausalLMLoss as original

        return original(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
    if not logits.is_floating_point() and not logits.is_complex():
        logits = logits.float()
    if shift_labels is None:
        shift_labels = _shifted(labels, ignore_index)
    if logits.shape != (*shift_labels.shape, vocab_size):
        logits, shift_labels = _rows(logits, vocab_size), shift_labels.reshape(-1)
    if not logits.is_cpu or not shift_labels.is_cpu:
        shift_labels = shift_labels.to(logits.device)
    is_tensor = isinstance(num_items_in_batch, Tensor)
    count: Any = num_items_in_batch
    loss = tvmops.softmax_cross_entropy(
        logits,
        shift_labels,
        ignore_index=ignore_index,
        reduction="mean",
        normalizer=count.to(logits.device) if is_tensor and (logits.is_meta or not count.is_cpu) else count,
    )
    if not is_tensor:
        return as_type(loss, torch.float32)
    dtype = promoted(torch.float32, count.dtype) if count.is_floating_point() else torch.float32
    return as_type(loss.reshape(count.shape) if count.dim() else loss, dtype)
