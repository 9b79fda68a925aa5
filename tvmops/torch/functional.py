"""In place of functions of ``torch.nn.functional``, ``torch.linalg`` and ``torch.nn.utils``."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn._reduction import legacy_get_string

import tvmops
from tvmops.errors import NotFiniteError
from tvmops.ops import checks
from tvmops.torch._tensors import as_type, is_channels_last, loss_type, promoted, widened, with_channels_last

__all__ = [
    "binary_cross_entropy_with_logits",
    "clip_grad_norm_",
    "cross_entropy",
    "linear_cross_entropy",
    "normalize",
    "vector_norm",
]

#: With fewer, rows are so short that a copy with the classes apart is quicker.
_FEWEST_CLASSES_LAST = 6


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """``torch.nn.functional.binary_cross_entropy_with_logits``, whose result has the type of `target`."""
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    if is_channels_last(input) and input.shape == target.shape and weight is None and pos_weight is None:
        return with_channels_last(
            lambda x, z: binary_cross_entropy_with_logits(x, z, reduction=reduction), input, target
        )
    dtype = loss_type(input, target.dtype if target.is_floating_point() else input.dtype)
    loss = tvmops.sigmoid_cross_entropy_with_logits(
        widened(input, dtype, reduction),
        target,
        pos_weight=pos_weight,
        sample_weight=weight,
        ignore_index=None,
        label_kind="dense",
        reduction=reduction,
    )
    return as_type(loss, dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """``torch.nn.functional.cross_entropy``, with the classes on the second axis."""
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    dtype, axis = input.dtype, 1 if input.dim() > 1 else 0
    if is_channels_last(input) and input.shape[1] >= _FEWEST_CLASSES_LAST:
        input, target, axis = input.movedim(1, -1), target.movedim(1, -1) if target.shape == input.shape else target, -1
    if target.is_floating_point():
        dtype = promoted(dtype, target.dtype)
        dtype = dtype if weight is None else promoted(dtype, weight.dtype)
    elif axis == 0 and target.shape == (1,):
        target = target[0]
    dtype = loss_type(input, dtype)
    loss = tvmops.softmax_cross_entropy(
        widened(input, dtype, reduction),
        target,
        axis=axis,
        label_smoothing=label_smoothing,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
    )
    return as_type(loss, dtype)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """``torch.nn.functional.linear_cross_entropy``, for class labels. It always works in chunks, whatever `options`."""
    if target.is_floating_point():
        expected = "class labels; for probabilities, use cross_entropy on the logits"
        raise checks.bad_type("linear_cross_entropy", "target", f"holds {target.dtype}", expected)
    loss = tvmops.linear_cross_entropy(
        input,
        linear_weight,
        target,
        bias=linear_bias,
        label_smoothing=label_smoothing,
        weight=weight,
        ignore_index=-100 if ignore_index is None else ignore_index,
        reduction=reduction,
    )
    return as_type(loss, loss_type(input, input.dtype))


def _axis(x: Tensor, dim: Any) -> Any:
    """To PyTorch, no axes mean all, and a tensor without axes has the axis 0."""
    if isinstance(dim, tuple | list):
        return None if not dim or (not x.dim() and tuple(dim) in ((0,), (-1,))) else dim
    return None if dim in (0, -1) and not x.dim() else dim


def _resized(out: Tensor, result: Tensor) -> Tensor:
    if result.requires_grad:
        raise checks.bad_value("tvmops.torch", "out", "was given while an input requires a gradient", "no out")
    if out.dtype != result.dtype:
        raise checks.bad_type("tvmops.torch", "out", f"holds {out.dtype}", str(result.dtype))
    return out.resize_(result.shape).copy_(result)


def normalize(
    input: Tensor, p: float = 2.0, dim: int | Sequence[int] | None = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    """``torch.nn.functional.normalize``, by default over the second axis."""
    if out is None or out.shape == input.shape:
        return tvmops.normalize(input, p, axis=_axis(input, dim), eps=eps, out=out)
    return _resized(out, normalize(input, p, dim, eps))


def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """``torch.linalg.vector_norm``. Ties for the largest or smallest element share the gradient."""
    norm = tvmops.p_norm(x if dtype is None else x.to(dtype), ord, axis=_axis(x, dim), keepdims=keepdim, ties="split")
    return norm if out is None else _resized(out, norm)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """``torch.nn.utils.clip_grad_norm_``. A norm that is not finite leaves the gradients as they are."""
    if (norm_type := float(norm_type)) == 0:
        raise checks.bad_value("clip_grad_norm_", "norm_type", "is 0", "another, as a count cannot be scaled down")
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    present = [gradient for parameter in given if (gradient := parameter.grad) is not None]
    if not present:
        return torch.tensor(0.0)
    gradients = [one.detach() if one.requires_grad else one for one in present]
    norm = tvmops.clip_by_global_norm_(gradients, float(max_norm), norm_type, eps=1e-6)
    if error_if_nonfinite and not norm.isfinite():
        raise NotFiniteError(
            f"clip_grad_norm_: the gradients' norm of order {norm_type} is non-finite ({norm.item()}), so they cannot "
            "be clipped; expected finite gradients, or error_if_nonfinite=False"
        )
    return as_type(norm, functools.reduce(promoted, {one.dtype for one in gradients}))
