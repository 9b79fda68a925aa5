"""An array over its p-norm along an axis."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

from tvmops import dtypes, frameworks
from tvmops.frameworks import device
from tvmops.frameworks.array import Array
from tvmops.frameworks.call import Call, Inputs, Saved
from tvmops.frameworks.public import public
from tvmops.ops import checks, operands
from tvmops.ops import p_norm as norms
from tvmops.ops.output import Output
from tvmops.runtime.places import Address
from tvmops.runtime.spec import Domain, Entry, Kind, Param, params, sizes


def _domain(_: str, variant: str) -> Domain:
    return {"p": ((2, 2) if variant == "2" else (-math.inf, math.inf),), "eps": ((0, sys.float_info.max),)}


def _entry(step: str, *own: Param) -> Entry:
    shared = (*sizes("outer length inner"), *params(Kind.NUMBER, "p eps"), *params(Kind.ARRAY, "x norm"))
    return Entry("normalize", step, (*shared, *own), ("2", "general"), domain=_domain)


_FORWARD = _entry("forward", *params(Kind.ARRAY, "normalized"))
_GRADIENT = _entry("gradient", *params(Kind.NUMBER, "scale"), *params(Kind.ARRAY, "grad_output dx"))
ENTRIES = _FORWARD, _GRADIENT, norms.FORWARD


class _Normalize(Call):
    inputs = ("x",)

    def prepare(self, name: str, x: Any, p: Any, axis: Any, eps: Any, target: Any) -> Array:
        array = checks.floats(name, "x", x)
        self.name, self.place = name, checks.place(name, target, "x", array)
        if name == "normalize":
            array = frameworks.autocast(array, "norm")
        self.power = norms.power_of(checks.number(name, "p", p), array.dtype)
        self.eps = checks.number(name, "eps", eps, 0, sys.float_info.max)
        self.view, *further = norms.views(array.shape, checks.axes(name, axis, "x", array.shape))
        if further:
            raise checks.bad_value(name, "axis", f"is {axis}", "one axis, or several that are adjacent")
        return array

    def _launch(self, entry: Entry, x: Array, *last: Address | float) -> None:
        if not x.size:
            return
        (outer, _, inner), values, (p, variant, precision) = self.view, x.contiguous(), self.power
        norm = device.scratch(self.place, (0 if variant == "2" else outer * inner,), "float64")
        if variant != "2":
            self.place.kernel(norms.FORWARD, x.dtype, precision, variant)(*self.view, p, values, 0, 0, norm.address)
        run = self.place.kernel(entry, x.dtype, dtypes.PRECISION[x.dtype], "2" if variant == "2" else "general")
        run(*self.view, p, self.eps, values, norm.address, *last)

    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        (x,) = self.here(inputs)
        result = Output(self.name, x, x.shape, x.dtype, out, (x,), x)
        self._launch(_FORWARD, x, result.address)
        return result.deliver()

    def gradient(self, upstream: Array, scale: float, x: Array, out: Any) -> Any:
        upstream, x = self.take("grad_output", upstream), self.take("x", x)
        dx = Output(self.name, x, x.shape, x.dtype, out, (x, upstream))
        self._launch(_GRADIENT, x, scale, upstream.contiguous(), dx.address)
        return dx.deliver()

    def backward(self, grad_output: Array, saved: Saved, needs: Sequence[bool]) -> tuple[Any, ...]:
        return (self.gradient(grad_output, 1.0, saved()[0], None),)


@public
def normalize(
    x: Any,
    p: float = 2.0,
    *,
    axis: int | Sequence[int] | None = -1,
    eps: float = 1e-12,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """``x / max(p_norm(x, p, axis=axis), eps)``, in the shape of x. The norm need not fit the type of x.

    >>> normalize(np.array([[3e20, 4e20], [0, 0]], np.float32))
    array([[0.6, 0.8],
           [0. , 0. ]], dtype=float32)
    """
    call = _Normalize()
    return frameworks.run(call, (call.prepare("normalize", x, p, axis, eps, target),), out)


@public
def normalize_grad(
    grad_output: Any,
    x: Any,
    p: float = 2.0,
    *,
    axis: int | Sequence[int] | None = -1,
    eps: float = 1e-12,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The gradient of `normalize`. Where the norm is below `eps`, it is ``grad_output / eps``.

    `grad_output` is a number, or an array of the type of x that broadcasts to it. At p = ±inf, ties share the slope.

    >>> normalize_grad([1.0, 0.0], [3.0, 4.0])
    array([ 0.128, -0.096])
    """
    call = _Normalize()
    array = call.prepare("normalize_grad", x, p, axis, eps, target)
    frameworks.refuse_tracked(call.name, call.inputs, (array,))
    return call.gradient(
        *operands.full_grad_output(call.name, grad_output, call.place, array.shape, array.dtype), array, out
    )
