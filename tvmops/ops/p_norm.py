"""The p-norm over some axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tvmops.arrays import adapters, device, operands, validate
from tvmops.arrays.array import Array, Inputs, Shape
from tvmops.arrays.output import Output
from tvmops.arrays.strides import keeps_order, permuted
from tvmops.ops.declaration import (
    Floats,
    Unchecked,
    declare,
)
from tvmops.ops.families.norms import FORWARD, GRADIENT, SETTLE, power_of, views
from tvmops.runtime.places import HOST, Address
from tvmops.tracing.call import Call, Saved


class _Norm(Call):
    """Its residual is the carried norm: see ``tvmops.ops.families.norms``."""

    inputs = ("x",)

    def prepare(
        self,
        x: Floats,
        p: float = 2.0,
        *,
        axis: int | Sequence[int] | None = None,
        keepdims: bool = False,
        ties: Literal["all", "split"] = "all",
    ) -> Inputs:
        """``(Σ|x|ᵖ)^(1/p)`` over `axis`, by default over the whole array. Nothing overflows or underflows on the way.

        p = 0 counts the non-zeros, and p = ±inf gives the largest or smallest |x|. There, the gradient goes in full to
        every tie (``ties="all"``) or is shared among them (``"split"``).

        >>> p_norm(np.array([[3e20, 4e20], [0, 1]], np.float32), axis=1)
        array([5.e+20, 1.e+00], dtype=float32)
        """
        self.locate("x", x)
        name, array = self.name, x if self.is_companion else adapters.autocast(x, "norm")
        self.split = ties == "split" and math.isinf(p)
        self.dtype, (self.p, self.variant, self.precision) = array.dtype, power_of(p, array.dtype)
        axes = validate.axes(name, axis, "x", array.shape)
        if self.p < 0 and any(array.shape[one] == 0 for one in axes):
            raise validate.bad_value(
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
        self.shape = self.kept_shape if keepdims else dropped
        return (array,)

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

    def _gradient(self, upstream: Array | float, x: Array, out: Any) -> Any:
        upstream, x = self.take("grad_output", upstream), self.take("x", x)
        inputs, for_autograd = (x, upstream, *self.residuals), not self.is_companion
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
        return (self._gradient(grad_output, saved()[0], None),)

    def _offer(self, norm: Any) -> None:
        """Use the forward result in the gradient, unless it is too coarse or may have left the normal numbers."""
        given = validate.floats(self.name, "norm", np.float64(norm) if type(norm) is int else norm)
        adapters.refuse_tracked(self.name, ("norm",), (given,))
        if given.shape not in (self.shape, self.kept_shape):
            raise validate.bad_value(self.name, "norm", f"has shape {given.shape}", f"{self.shape}, that of the result")
        # On a device, a look at the values would stall.
        if given.dtype == self.dtype == self.precision and given.size and given.place is HOST:
            values, limits = given.view(), np.finfo(self.dtype)
            if limits.tiny <= values.min() and values.max() <= limits.max:
                self.residuals = (self.take("norm", given),)

    def gradient(self, inputs: Inputs, out: Any, grad_output: Any, *, norm: Unchecked = None) -> Any:
        upstream = validate.grad_output(self.name, grad_output, self.shape)
        if norm is not None:
            self._offer(norm)
        return self._gradient(upstream, inputs[0], out)


p_norm, p_norm_grad = declare(
    "p_norm",
    _Norm,
    (FORWARD, GRADIENT, SETTLE),
    grad="""The gradient of `p_norm`: ``grad_output · sign(x) · (|x| / norm)^(p-1)``, and 0 where x or the norm is 0.

    `grad_output` is a number, or broadcasts to the norm. `norm` is the forward result, which saves a pass over x.

    >>> p_norm_grad(1.0, [3.0, -4.0])
    array([ 0.6, -0.8])
    """,
)
