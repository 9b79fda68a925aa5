"""Each operation on the numbers of an element: its value in NumPy, its error bound, and its slopes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tvmops.lang.functions import exp, log, sigmoid, sign, where
from tvmops.lang.values import Value, arithmetic

#: What an argument adds to its gradient: None for nothing, a value, or a value and the condition under which it counts.
Share: TypeAlias = "Value | tuple[Value, Value] | None"
#: The relative error of one rounding, in float32 and in float64.
ROUNDING = (6e-8, 1.2e-16)
_EXACT = (0.0, 0.0)


class Primitive(NamedTuple):
    """An operation."""

    in_numpy: Callable[..., Any]
    #: The relative error of a kernel, in float32 and in float64. `tvmops.lang.functions` states the same.
    bounds: tuple[float, float]
    #: From the result's gradient, the result and the arguments to the share of each argument.
    shares: Callable[..., tuple[Share, ...]]


def _of_power(g: Value, y: Value, x: Value, p: Value) -> tuple[Share, ...]:
    if p.operation == "constant":
        return (g * (p * (x if p.constant == 2 else x ** (p.constant - 1))) if p.constant else None), None
    return (g * (p * x ** (p - 1)), p != 0), (g * y * log(x), ~((x == 0) & (p >= 0)))


def _of_maximum(g: Value, larger: Value, smaller: Value) -> tuple[Share, ...]:
    share = g * where(larger == smaller, 0.5, 1)
    return (share, ~(larger < smaller)), (share, ~(smaller < larger))


def _softplus(x: Any) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _sigmoid(x: Any) -> Any:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


_erf = np.vectorize(math.erf, otypes=[np.float64])
PRIMITIVES = {
    "+": Primitive(np.add, ROUNDING, lambda g, y, a, b: (g, g)),
    "-": Primitive(np.subtract, ROUNDING, lambda g, y, a, b: (g, -g)),
    "*": Primitive(np.multiply, ROUNDING, lambda g, y, a, b: (g * b, g * a)),
    "/": Primitive(np.divide, ROUNDING, lambda g, y, a, b: (g / b, -(g / b * y))),
    # For each unit of 2 + |exponent|.
    "**": Primitive(np.power, (2e-7, 3e-16), _of_power),
    "negative": Primitive(np.negative, _EXACT, lambda g, y, x: (-g,)),
    "abs": Primitive(np.abs, _EXACT, lambda g, y, x: (g * sign(x),)),
    "sign": Primitive(np.sign, _EXACT, lambda g, y, x: (None,)),
    "stop_gradient": Primitive(np.positive, _EXACT, lambda g, y, x: (None,)),
    "where": Primitive(np.where, _EXACT, lambda g, y, test, a, b: (None, (g, test), (g, ~test))),
    "maximum": Primitive(np.maximum, _EXACT, lambda g, y, a, b: _of_maximum(g, a, b)),
    "minimum": Primitive(np.minimum, _EXACT, lambda g, y, a, b: _of_maximum(g, b, a)),
    "exp": Primitive(np.exp, (4e-7, 4e-16), lambda g, y, x: (g * y,)),
    "expm1": Primitive(np.expm1, (1e-6, 1e-15), lambda g, y, x: (g * exp(x),)),
    "log": Primitive(np.log, (5e-7, 7e-16), lambda g, y, x: (g / x,)),
    "log1p": Primitive(np.log1p, (6e-7, 8e-16), lambda g, y, x: (g / (1 + x),)),
    "sqrt": Primitive(np.sqrt, ROUNDING, lambda g, y, x: (g / (2 * y),)),
    "rsqrt": Primitive(lambda x: 1 / np.sqrt(x), (1.2e-7, 2.3e-16), lambda g, y, x: (-0.5 * g * y * y * y,)),
    "sigmoid": Primitive(_sigmoid, (6e-7, 7e-16), lambda g, y, x: (g * (y * sigmoid(-x)),)),
    "softplus": Primitive(_softplus, (8e-7, 9e-16), lambda g, y, x: (g * sigmoid(x),)),
    "tanh": Primitive(np.tanh, (1e-6, 1e-15), lambda g, y, x: (g * arithmetic("tanh_slope", x),)),
    "tanh_slope": Primitive(lambda x: np.cosh(x) ** -2, (1e-6, 1e-15), lambda g, y, x: (None,)),
    "erf": Primitive(_erf, (5e-7, 6e-16), lambda g, y, x: (g * (2 / math.sqrt(math.pi) * exp(-(x * x))),)),
    "atan": Primitive(np.arctan, (5e-7, 6e-16), lambda g, y, x: (g / (1 + x * x),)),
}
#: That of a row's sum, relative to the sum of its magnitudes.
SUM_BOUNDS = (2e-6, 1e-13)
