"""In place of functions of ``torch.nn.functional``, ``torch.linalg`` and ``torch.nn.utils``."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor

import tvmops
from tvmops.arrays import validate
from tvmops.errors import NotFiniteError, also
from tvmops.ops.linear import linear as _linear
from tvmops.torch import _errors
from tvmops.torch._arguments import as_float, check_binary, number, old_reduction, softmax_labels, warn_caller
from tvmops.torch._errors import with_original_errors
from tvmops.torch._strides import dense_loss, memory_order, restored
from tvmops.torch._types import HALVES, as_type, loss_type, promoted, widened

__all__ = [
    "binary_cross_entropy_with_logits",
    "clip_grad_norm_",
    "cross_entropy",
    "l1_loss",
    "linear",
    "linear_cross_entropy",
    "normalize",
    "smooth_l1_loss",
    "vector_norm",
]

#: The other names that PyTorch takes for the parameters of `vector_norm`, most of them NumPy's.
_SYNONYMS = {"input": "x", "a": "x", "x1": "x", "axis": "dim", "keepdims": "keepdim"}


@with_original_errors(_errors.of_binary_cross_entropy)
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
    if size_average is not None or reduce is not None or reduction == "elementwise_mean":
        reduction = old_reduction(reduction, size_average, reduce)
    if not (dtype := target.dtype).is_floating_point:
        check_binary("binary_cross_entropy_with_logits", "target", target)
        dtype = input.dtype
    dtype = loss_type(input, dtype)
    loss = dense_loss(
        tvmops.sigmoid_cross_entropy_with_logits,
        widened(input, dtype, reduction),
        target,
        weight,
        pos_weight=pos_weight,
        ignore_index=None,
        label_kind="dense",
        reduction=reduction,
    )
    return as_type(loss, dtype)


@with_original_errors(_errors.of_cross_entropy)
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
    if size_average is not None or reduce is not None or reduction == "elementwise_mean":
        reduction = old_reduction(reduction, size_average, reduce)
    dtype, rank = input.dtype, input.dim()
    if target.dim() == rank:
        target = softmax_labels("cross_entropy", "target", input, target, ignore_index)
        dtype = promoted(dtype, target.dtype)
        dtype = promoted(dtype, weight.dtype) if weight is not None and target.is_floating_point() else dtype
    # A small call notices each step, and the usual one needs no change of type.
    if not (is_plain := dtype is input.dtype is torch.float32):
        dtype = loss_type(input, dtype)
    loss = tvmops.softmax_cross_entropy(
        input if is_plain else widened(input, dtype, reduction),
        target,
        axis=1 if rank > 1 else 0,
        label_smoothing=label_smoothing if type(label_smoothing) is float else number(label_smoothing),
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
    )
    return loss if is_plain else as_type(loss, dtype)


def _distance(input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, beta: float) -> Tensor:
    if target.shape != input.shape:
        shapes = f"input {tuple(input.shape)} and target {tuple(target.shape)}"
        warn_caller(f"{shapes} have different shapes, and are broadcast", 3)
    dtype, normalizer = promoted(input.dtype, target.dtype), None
    if weight is not None:
        if weight.shape != input.shape:
            raise validate.bad_value("l1_loss", "weight", f"has shape {tuple(weight.shape)}", "that of input")
        dtype = promoted(dtype, weight.dtype)
        normalizer = weight.sum(dtype=promoted(dtype, torch.float32)) if reduction == "mean" else None
    dtype = loss_type(input, dtype)
    loss = dense_loss(
        tvmops.smooth_l1_loss,
        widened(input, dtype, reduction) if input.is_floating_point() else input.to(dtype),
        target,
        weight,
        follows_labels=False,
        beta=beta,
        reduction=reduction,
        normalizer=normalizer,
    )
    return as_type(loss, dtype)


@with_original_errors()
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """``torch.nn.functional.l1_loss``. With a `weight`, the mean divides by its sum."""
    if size_average is not None or reduce is not None or reduction == "elementwise_mean":
        reduction = old_reduction(reduction, size_average, reduce)
    return _distance(input, target, weight, reduction, 0.0)


@with_original_errors()
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """``torch.nn.functional.smooth_l1_loss``."""
    if size_average is not None or reduce is not None or reduction == "elementwise_mean":
        reduction = old_reduction(reduction, size_average, reduce)
    return _distance(input, target, None, reduction, number(beta))


@with_original_errors()
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``torch.nn.functional.linear``. The bias is one value for each output, or one for all."""
    is_vector = weight.dim() == 1
    weight = weight[None] if is_vector else weight
    if bias is not None and bias.shape != weight.shape[:1] and weight.dim() == 2 and bias.dim() <= input.dim():
        is_row = bias.numel() == 1 or bias.shape == (*[1] * (bias.dim() - 1), weight.shape[0])
        bias = bias.reshape(-1).expand(weight.shape[0]) if is_row else bias
    result: Tensor = _linear(input, weight, bias)
    return result[..., 0] if is_vector else result


@with_original_errors(_errors.of_linear_cross_entropy)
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
        raise validate.bad_type("linear_cross_entropy", "target", f"holds {target.dtype}", expected)
    if reduction == "elementwise_mean":
        reduction = old_reduction(reduction)
    if input.dim() == 1 and target.shape == (1,):
        target = target[0]
    loss = tvmops.linear_cross_entropy(
        input,
        linear_weight,
        target,
        bias=linear_bias,
        label_smoothing=number(label_smoothing),
        weight=weight,
        ignore_index=-100 if ignore_index is None else ignore_index,
        reduction=reduction,
    )
    return as_type(loss, loss_type(input, input.dtype))


def _axis(x: Tensor, dim: Any) -> Any:
    """To PyTorch, no axes mean all, and a tensor without axes has the axis 0."""
    if isinstance(dim, tuple | list):
        return None if not dim or (not x.dim() and tuple(dim) in ((0,), (-1,))) else dim
    return None if not x.dim() and dim in (0, -1) else dim


def _copied(function: str, result: Tensor, out: Tensor, depth: int) -> Tensor:
    """`out`, which is resized if it must be. The user's code is `depth` frames above this one."""
    if result.requires_grad or (out.requires_grad and torch.is_grad_enabled()):
        raise validate.bad_value(function, "out", "was given while it or an input requires a gradient", "no out")
    if out.device != result.device:
        raise validate.bad_value(function, "out", f"is on {out.device}", f"it on {result.device}")
    if out.shape != result.shape:
        if out.numel():
            change = f"from {tuple(out.shape)} to {tuple(result.shape)}"
            warn_caller(f"{function}: out was resized {change}, which is deprecated", depth)
        out.resize_(result.shape).as_strided_(result.shape, result.stride())
    return out.copy_(result)


def _normalized_in_order(x: Tensor, p: float, axis: Any, eps: float) -> Tensor:
    order = memory_order(x)
    axes = validate.axes("normalize", axis, "input", tuple(x.shape))
    moved = [position for position, one in enumerate(order) if one in axes]
    if moved[-1] - moved[0] < len(moved):
        return restored(tvmops.normalize(x.permute(order), p, axis=moved, eps=eps), order)
    # The operator needs the axes side by side, and in memory they are not.
    return restored(tvmops.normalize(x, p, axis=axis, eps=eps).permute(order).contiguous(), order)


@with_original_errors()
def normalize(
    input: Tensor, p: float = 2.0, dim: int | Sequence[int] | None = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    """``torch.nn.functional.normalize``, by default over the second axis. `p` may be "fro" or None, for 2."""
    power: Any = p
    p, axis, eps = 2.0 if power is None or power == "fro" else number(p), _axis(input, dim), number(eps)
    if out is not None and out.shape == input.shape and out.dtype == input.dtype:
        return tvmops.normalize(input, p, axis=axis, eps=eps, out=out)
    if input.is_contiguous():
        result = tvmops.normalize(input, p, axis=axis, eps=eps)
    else:
        result = _normalized_in_order(input, p, axis, eps)
    if out is None:
        return result
    if not out.dtype.is_floating_point:
        raise validate.bad_type("normalize", "out", f"holds {out.dtype}", "a float type")
    return _copied("normalize", result, out, 3)


def _with_synonyms(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Tensor:
        for name in list(options):
            if name in _SYNONYMS:
                if _SYNONYMS[name] in options:
                    raise validate.bad_type(function.__name__, name, f"was given with {_SYNONYMS[name]}", "only one")
                options[_SYNONYMS[name]] = options.pop(name)
        return function(*arguments, **options)

    return call


@_with_synonyms
@with_original_errors()
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """``torch.linalg.vector_norm``. Ties for the largest or smallest element share the gradient.

    As there, ``input`` stands for `x`, ``axis`` for `dim` and ``keepdims`` for `keepdim`.
    """
    if dtype is not None:
        own = x.dtype
        if isinstance(dtype, torch.dtype | type) and not own.is_complex:
            x = x.to(dtype)
        if not isinstance(dtype, torch.dtype | type) or promoted(own, x.dtype) != x.dtype:
            raise validate.bad_type("vector_norm", "dtype", f"is {dtype!r:.40}", f"a type that holds all of {own}")
    norm = tvmops.p_norm(x, number(ord), axis=_axis(x, dim), keepdims=keepdim, ties="split")
    if out is None:
        return norm
    if out.dtype != norm.dtype:
        raise validate.bad_type("vector_norm", "out", f"holds {out.dtype}", str(norm.dtype))
    return _copied("vector_norm", norm, out, 4)


def _parameters(parameters: Any) -> list[Any]:
    try:
        given = [parameters] if isinstance(parameters, Tensor) else iter(parameters)
    except TypeError:
        came = f"is a {type(parameters).__name__}"
        raise validate.bad_type("clip_grad_norm_", "parameters", came, "a tensor, or several") from None
    if not (given := list(given)) and isinstance(parameters, GeneratorType):
        message = "clip_grad_norm_: `parameters` is an empty generator, perhaps used up, so nothing is clipped"
        warnings.warn(message, stacklevel=4)
    return given


def _gradients(parameters: list[Any]) -> list[Tensor]:
    gradients = []
    for parameter in parameters:
        try:
            gradient = parameter.grad
        except AttributeError:
            refusal = validate.bad_type(
                "clip_grad_norm_", "parameters", f"holds a {type(parameter).__name__}", "tensors"
            )
            raise also(refusal, AttributeError) from None
        if gradient is not None:
            gradients.append(gradient.detach() if gradient.requires_grad else gradient)
    return gradients


def _check_finite(norm: Tensor, norm_type: float) -> None:
    message = (
        f"clip_grad_norm_: the gradients' norm of order {norm_type} is non-finite in {norm.dtype}, so they cannot be "
        "clipped; expected finite gradients, or error_if_nonfinite=False"
    )
    if torch.compiler.is_compiling() or norm.is_meta:
        torch._assert_async(norm.isfinite(), message)
    elif not norm.isfinite():
        raise NotFiniteError(message)


@with_original_errors()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """``torch.nn.utils.clip_grad_norm_``. A norm that is not finite leaves the gradients as they are."""
    given = _parameters(parameters)
    if (sharded := sys.modules.get("torch.distributed.tensor")) and sharded.DTensor in map(type, given):
        from tvmops.sharding import lists

        with lists.for_parameters("clip_grad_norm_", given):
            return _clipped(given, max_norm, norm_type, error_if_nonfinite)
    return _clipped(given, max_norm, norm_type, error_if_nonfinite)


def _clipped(parameters: list[Any], max_norm: float, norm_type: float, error_if_nonfinite: bool) -> Tensor:
    max_norm = as_float("clip_grad_norm_", "max_norm", max_norm)
    norm_type = as_float("clip_grad_norm_", "norm_type", norm_type)
    if norm_type == 0:
        raise validate.bad_value("clip_grad_norm_", "norm_type", "is 0", "another, as a count cannot be scaled down")
    gradients = _gradients(parameters)
    if not gradients:
        return torch.tensor(0.0)
    dtype = gradients[0].dtype
    for gradient in gradients:
        if gradient.dtype != dtype:
            dtype = torch.promote_types(dtype, gradient.dtype)
    if error_if_nonfinite and dtype in HALVES:
        # The operator would clip by a norm that fits float32, and the error must come before any write.
        _check_finite(tvmops.global_norm(gradients, norm_type).to(dtype), norm_type)
    norm = as_type(tvmops.clip_by_global_norm_(gradients, max_norm, norm_type, eps=1e-6), dtype)
    if error_if_nonfinite and dtype not in HALVES:
        _check_finite(norm, norm_type)
    return norm
