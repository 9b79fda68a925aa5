"""The p-norm over some axes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tvmops import dtypes, frameworks
from tvmops.frameworks import device
from tvmops.frameworks.array import Array, Shape
from tvmops.frameworks.call import Call, Inputs, Saved
from tvmops.frameworks.public import public
from tvmops.frameworks.strides import keeps_order, permuted
from tvmops.ops import checks, operands
from tvmops.ops.output import Output
from tvmops.runtime.places import HOST, Address
from tvmops.runtime.spec import Domain, Entry, Kind, params, sizes

_SPECIAL = {0.0: "0", 1.0: "1", 2.0: "2", 3.0: "3", math.inf: "extreme", -math.inf: "extreme"}
_VARIANTS, _WIDE = (*dict.fromkeys(_SPECIAL.values()), "above-2", "general"), ("general",)
#: The root multiplies a sum's error by 1/p, and the gradient a norm's by p. Outside this range of |p|, float32
#: arithmetic would not do.
_NARROW_POWERS = (0.5, 256.0)
#: Beyond these, float64 cannot tell the norm from that at the limit, or the exponents would overflow.
_POWER_LIMITS = (1e-300, 1e14)


def _domain(precision: str, variant: str) -> Domain:
    if variant == "above-2":
        return {"p": ((2, _NARROW_POWERS[1]),)}
    if variant != "general":
        return {"p": tuple((p, p) for p, special in _SPECIAL.items() if special == variant)}
    low, high = _POWER_LIMITS if precision == "float64" else _NARROW_POWERS
    return {"p": ((low, high), (-high, -low))}


_P, _SIZE = params(Kind.NUMBER, "p"), sizes("size")
ENTRIES = FORWARD, GRADIENT, SETTLE = (
    Entry(
        "p_norm",
        "forward",
        (*sizes("outer length inner"), *_P, *params(Kind.ARRAY, "x norm carried exact")),
        _VARIANTS,
        _WIDE,
        domain=_domain,
        intermediate_types=("float64",),
    ),
    Entry(
        "p_norm",
        "gradient",
        (*_SIZE, *_P, *params(Kind.OPERAND, "carried grad_output ties"), *params(Kind.ARRAY, "x dx")),
        _VARIANTS,
        _WIDE,
        domain=_domain,
    ),
    Entry(
        "p_norm",
        "settle",
        (*_SIZE, *params(Kind.OPERAND, "exact"), *params(Kind.ARRAY, "norm carried")),
        _WIDE,
        _WIDE,
        intermediate_types=("float32",),
    ),
)


class Power(NamedTuple):
    """A power, as kernels take it."""

    p: float
    variant: str
    precision: str


@functools.lru_cache(maxsize=64)
def power_of(p: float, dtype: str) -> Power:
    """The kernel for the p-norm of a type."""
    if p in _SPECIAL:
        return Power(p, _SPECIAL[p], dtypes.PRECISION[dtype])
    p = math.copysign(min(max(abs(p), _POWER_LIMITS[0]), _POWER_LIMITS[1]), p)
    if not _NARROW_POWERS[0] <= abs(p) <= _NARROW_POWERS[1]:
        return Power(p, "general", "float64")
    return Power(p, "above-2" if p > 2 else "general", dtypes.PRECISION[dtype])


def views(shape: Shape, axes: set[int]) -> list[Shape]:
    """The ``(outer, length, inner)`` of one reduction for each run of adjacent axes, the longest run first."""
    left = list(shape)
    found: list[Shape] = []
    present = (axis for axis, size in enumerate(shape) if size != 1)
    runs = [list(run) for reduced, run in itertools.groupby(present, axes.__contains__) if reduced]
    for run in sorted(runs, key=lambda run: -math.prod(shape[axis] for axis in run)):
        first, end = run[0], run[-1] + 1
        found.append((math.prod(left[:first]), math.prod(left[first:end]), math.prod(left[end:])))
        left[first:end] = [1] * (end - first)
    return found or [(1, 1, math.prod(shape))]


class _Norm(Call):
    """Its residual is the carried norm: see ``tvmops.computes.p_norm``."""

    inputs = ("x",)

    def prepare(self, name: str, x: Any, p: Any, axis: Any, keepdims: Any, ties: Any, target: Any) -> Array:
        array, self.p = checks.floats(name, "x", x), checks.number(name, "p", p)
        self.name, self.place = name, checks.place(name, target, "x", array)
        if name == "p_norm":
            array = frameworks.autocast(array, "norm")
        self.split = checks.choice(name, "ties", ties, ("all", "split")) == "split" and math.isinf(self.p)
        self.dtype, (self.p, self.variant, self.precision) = array.dtype, power_of(self.p, array.dtype)
        axes = checks.axes(name, axis, "x", array.shape)
        if self.p < 0 and any(array.shape[one] == 0 for one in axes):
            raise checks.bad_value(
                name, "x", f"of shape {array.shape} is empty along a reduced axis", "elements, as p < 0"
            )
        self.kept_shape = self.kept = tuple(1 if one in axes else size for one, size in enumerate(array.shape))
        shape, order = array.shape, None if array.address is not None else array.order()
        dropped = tuple(size for one, size in enumerate(shape) if one not in axes)
        if order and keeps_order(order, tuple(set(order) - axes), shape):
            # The results come in the same order, so x is read where it lies.
            self.order, self.kept, shape = order, permuted(self.kept, order), permuted(shape, order)
            axes = {*map(order.index, axes)}
        # Without elements, the norms that lead from one view to the next could still be any number.
        is_empty = 0 in shape
        self.views = [(math.prod(dropped), int(0 in dropped), 1)] if is_empty else views(shape, axes)
        self.shape = self.kept_shape if checks.flag(name, "keepdims", keepdims) else dropped
        return array

    def _chain(self, x: Address, p: float, variant: str, precision: str) -> Array:
        """The float64 norm, as a norm of norms."""
        dtype = self.dtype
        for outer, length, inner in self.views:
            exact = device.scratch(self.place, (outer * inner,), "float64")
            self.place.kernel(FORWARD, dtype, precision, variant)(outer, length, inner, p, x, 0, 0, exact.contiguous())
            held, x, dtype, precision = exact, exact.contiguous(), "float64", "float64"
            # Counts of non-zeros add up.
            p, variant = (1.0, "1") if variant == "0" else (p, variant)
        return held

    @property
    def _carries(self) -> bool:
        return self.variant not in ("0", "1")

    def _reduce(self, x: Address, norm: Address, carried: Address) -> None:
        if len(self.views) == 1:
            run = self.place.kernel(FORWARD, self.dtype, self.precision, self.variant)
            run(*self.views[0], self.p, x, norm, carried, 0)
        else:
            exact = self._chain(x, self.p, self.variant, self.precision)
            settle = self.place.kernel(SETTLE, self.dtype, self.precision)
            settle(exact.size, *exact.operand(exact.shape), norm, carried)

    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        inputs = self.here(inputs)
        norm = Output(self.name, inputs[0], self.shape, self.dtype, out, inputs)
        carried = (
            self.keep(inputs[0], self.kept_shape, self.precision).contiguous() if for_backward and self._carries else 0
        )
        self._reduce(inputs[0].permuted(self.order).contiguous(), norm.address, carried)
        return norm.deliver()

    def gradient(self, upstream: Array | float, x: Array, out: Any) -> Any:
        upstream, x = self.take("grad_output", upstream), self.take("x", x)
        inputs, for_autograd = (x, upstream, *self.residuals), self.name == "p_norm"
        dx = Output(self.name, x, x.shape, self.dtype, out, inputs, None, self.order, for_autograd)
        if not x.size:
            return dx.deliver()
        x = x.permuted(self.order)
        values, run = x.contiguous(), self.place.kernel(GRADIENT, self.dtype, self.precision, self.variant)
        norm = self.residuals[0] if self.residuals else None
        if norm is None and self._carries:
            norm = device.scratch(self.place, self.kept, self.precision)
            self._reduce(values, 0, norm.contiguous())
        carried, one = operands.slots(norm or 1.0, x.shape, self.kept), operands.slots(1.0, ())
        ties: Array | float = 1.0
        if self.split:
            # The gradient of the plain sum marks the ties, so its count of non-zeros is theirs.
            run(x.size, self.p, *carried, *one, *one, values, dx.address)
            ties = self._chain(dx.address, 0.0, "0", self.precision)
        slots = (*operands.slots(upstream, x.shape, self._aligned(upstream)), *operands.slots(ties, x.shape, self.kept))
        run(x.size, self.p, *carried, *slots, values, dx.address)
        return dx.deliver()

    def _aligned(self, upstream: Array | float) -> Shape:
        """The shape of `upstream`, which broadcasts to the result, with the reduced axes put back."""
        if not isinstance(upstream, Array) or upstream.size == 1:
            return ()
        padded = (1,) * (len(self.shape) - len(upstream.shape)) + upstream.shape
        lengths = (own for own, size in zip(padded, self.shape, strict=True) if size != 1)
        return tuple(1 if size == 1 else next(lengths) for size in self.kept)

    def backward(self, grad_output: Array, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        return (self.gradient(grad_output, saved()[0], None),)

    def offer(self, norm: Any) -> None:
        """Use the forward result in the gradient, unless it is too coarse or may have left the normal numbers."""
        given = checks.floats(self.name, "norm", np.float64(norm) if type(norm) is int else norm)
        frameworks.refuse_tracked(self.name, ("norm",), (given,))
        if given.shape not in (self.shape, self.kept_shape):
            raise checks.bad_value(self.name, "norm", f"has shape {given.shape}", f"{self.shape}, that of the result")
        # On a device, a look at the values would stall.
        if given.dtype == self.dtype == self.precision and given.size and given.place is HOST:
            values, limits = given.view(), np.finfo(self.dtype)
            if limits.tiny <= values.min() and values.max() <= limits.max:
                self.residuals = (self.take("norm", given),)


@public
def p_norm(
    x: Any,
    p: float = 2.0,
    *,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    ties: str = "all",
    target: str | None = None,
    out: Any = None,
) -> Any:
    """``(Σ|x|ᵖ)^(1/p)`` over `axis`, by default over the whole array. Nothing overflows or underflows on the way.

    p = 0 counts the non-zeros, and p = ±inf gives the largest or smallest |x|. There, the gradient goes in full to
    every tie (``ties="all"``) or is shared among them (``"split"``).

    >>> p_norm(np.array([[3e20, 4e20], [0, 1]], np.float32), axis=1)
    array([5.e+20, 1.e+00], dtype=float32)
    """
    call = _Norm()
    return frameworks.run(call, (call.prepare("p_norm", x, p, axis, keepdims, ties, target),), out)


@public
def p_norm_grad(
    grad_output: Any,
    x: Any,
    p: float = 2.0,
    *,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    ties: str = "all",
    norm: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The gradient of `p_norm`: ``grad_output · sign(x) · (|x| / norm)^(p-1)``, and 0 where x or the norm is 0.

    `grad_output` is a number, or broadcasts to the norm. `norm` is the forward result, which saves a pass over x.

    >>> p_norm_grad(1.0, [3.0, -4.0])
    array([ 0.6, -0.8])
    """
    call = _Norm()
    array = call.prepare("p_norm_grad", x, p, axis, keepdims, ties, target)
    upstream = checks.grad_output(call.name, grad_output, call.shape)
    frameworks.refuse_tracked(call.name, ("grad_output", "x"), (upstream, array))
    if norm is not None:
        call.offer(norm)
    return call.gradient(upstream, array, out)
