"""The p-norm and its gradient.

The gradient needs the norm in full, even where it is not a normal number. So the forward pass hands it a *carried*
norm, in the type of the arithmetic: the norm itself, or else its negative times 2⁻⁶⁴ (if large) or 2⁶⁴ (if small).
"""

from __future__ import annotations

import functools
import math
import operator

from tvmops.computes.field import Field, is_nan, sqrt, where
from tvmops.computes.graph import Axes, Graph, Map, Reduce, Shortcut, Step, largest, total
from tvmops.computes.vector_math import FORMATS, choose, exp2_of_product, log2_of_ratio, power, scaled, with_sign_of

_SHIFT = 64


def _is_ordinary(magnitude: Field) -> Field:
    return (magnitude > 0) & (magnitude < math.inf)


def _peak(magnitude: Field, p: Field, over: Axes, needed: Field | None = None) -> Field:
    """The largest magnitude for ``p > 0``, else the smallest. Comparing bits as integers lets a NaN win."""
    form = FORMATS[magnitude.dtype]
    # The sums are signed, where they cannot overflow. TVM tells LLVM that unsigned ones never wrap.
    flip = choose(p > 0, 0, -1, form.signed)
    offset = flip & (form.infinity_bits + 1)
    key = largest(((magnitude.view(form.signed) ^ flip) + offset).view(form.unsigned), over, needed)
    return ((key.view(form.signed) - offset) ^ flip).view(magnitude.dtype)


def carry(graph: Graph, base: Field, *factors: Field) -> Field:
    """The carried form of a float64 norm, which is given as a product whose parts stay in range where it does not."""
    form, norm = FORMATS[graph.precision], functools.reduce(operator.mul, factors, base)
    is_large = norm > form.largest
    shifted = functools.reduce(
        operator.mul, factors, base * choose(is_large, -(2.0**-_SHIFT), -(2.0**_SHIFT), "float64")
    )
    return where(is_large | (norm < form.smallest), shifted, norm).astype(graph.precision)


def _by_shift(carried: Field, large: float, small: float, plain: float) -> Field:
    return where(carried < 0, choose(carried < -1, large, small, carried.dtype), plain)


def shift_of(carried: Field) -> Field:
    """The factor on the norm that gives the magnitude of its carried form."""
    return _by_shift(carried, 2.0**-_SHIFT, 2.0**_SHIFT, 1)


def _results(graph: Graph, base: Field, *factors: Field) -> dict[str, Field]:
    norm = functools.reduce(operator.mul, factors, base)
    return {"norm": graph.result(norm), "carried": carry(graph, base, *factors), "exact": norm}


def small_power(graph: Graph, magnitude: Field, p: Field, over: Axes) -> tuple[Field, Field]:
    """For p of 2 or 3: the plain sum, and two more passes only where that overflowed or lost terms."""

    def raised(value: Field) -> Field:
        return value * value if graph.variant == "2" else value * value * value

    plain = total(raised(magnitude), over)
    floor = graph.integer("length").astype("float64") * (4 * FORMATS[graph.precision].smallest)
    doubtful = (plain < floor) | (plain > FORMATS[graph.precision].largest)
    peak = _peak(magnitude, p, over, doubtful)
    rescaled = doubtful & _is_ordinary(peak)
    powers = where(rescaled, total(raised(magnitude / peak), over, rescaled), plain)
    if graph.variant == "2":
        root = sqrt(powers.astype(graph.precision)).astype("float64")
    else:
        root = where(_is_ordinary(powers), power(powers, 1 / p), powers)
    # Scaling by the peak comes last, so that the carried norm can shift it first.
    return where(rescaled, peak.astype("float64"), root), where(rescaled, root, 1)


def _any_power(graph: Graph, magnitude: Field, p: Field, over: Axes) -> tuple[Field, ...]:
    """``peak · (Σ (|x| / peak)ᵖ)^(1/p)``, whose terms are at most 1."""
    peak = _peak(magnitude, p, over)
    if graph.variant == "above-2":
        # A ratio that underflows has a power that does too, so the plain quotient will do.
        terms = power(magnitude / peak, p)
    else:
        terms = where(_is_ordinary(magnitude), exp2_of_product(p, *log2_of_ratio(magnitude, peak)), 0)
    half_root = where(_is_ordinary(peak), power(total(terms, over), 0.5 / p), 1)
    return peak.astype("float64"), half_root, half_root


def forward(graph: Graph) -> list[Step]:
    """The norm over the middle axis: rounded, carried, and in float64 for a further reduction."""
    axes, p = graph.axes("outer length inner"), graph.number("p")
    magnitude, over = abs(graph.array("x", axes)), axes[1:2]
    factors: list[Field] = []
    if graph.variant == "0":
        base = total(where(magnitude > 0, 1, magnitude), over)
    elif graph.variant == "1":
        # A few terms can overflow the arithmetic before their sum goes on in float64.
        plain = total(magnitude, over)
        overflowed = plain.equals(math.inf)
        base = where(overflowed, total(magnitude * 2.0**-8, over, overflowed) * 2.0**8, plain)
    elif graph.variant == "extreme":
        base = _peak(magnitude, p, over).astype("float64")
    elif graph.variant in ("above-2", "general"):
        base, *factors = _any_power(graph, magnitude, p, over)
    else:
        base, *factors = small_power(graph, magnitude, p, over)
    return [Reduce(axes, _results(graph, base, *factors))]


def settle(graph: Graph) -> list[Step]:
    """The rounded and the carried form of float64 norms, which end a chain of reductions."""
    axes = graph.axes("size")
    results = _results(graph, graph.operand("exact", axes, "float64"))
    return [Map(axes, {name: results[name] for name in ("norm", "carried")})]


def any_slope(p: Field, magnitude: Field, carried: Field) -> Field:
    """``(magnitude / norm)^(p-1)``, for a finite p and for any two values above 0."""
    exponent, norm = p - 1, abs(carried)
    whole, part = log2_of_ratio(magnitude, norm)
    slope = exp2_of_product(exponent, whole + _by_shift(carried, -_SHIFT, _SHIFT, 0), part)
    # With x or the norm infinite, the limit is 0 for one of them alone, except for a finite x where p < 1.
    limit = where(magnitude < math.inf, choose(exponent > 0, 0, math.inf, norm.dtype), 0)
    limit = where(is_nan(magnitude - norm), math.nan, limit)
    return where((magnitude < math.inf) & (norm < math.inf), slope, limit)


def _ordinary_slope(graph: Graph, ratio: Field) -> Field:
    """``sign(ratio) · |ratio|^(p-1)``, for ``p ≥ 2``."""
    if graph.variant == "above-2":
        return where(abs(ratio) > 0, with_sign_of(ratio, power(abs(ratio), graph.number("p") - 1)), ratio)
    return ratio * abs(ratio) if graph.variant == "3" else ratio


def gradient(graph: Graph) -> list[Step]:
    """``grad_output · sign(x) · (|x| / norm)^(p-1)``, and 0 where x or the norm is 0."""
    axes = graph.axes("size")
    x, carried = graph.array("x", axes), graph.operand("carried", axes)
    magnitude, norm = abs(x), abs(carried)

    shifted = magnitude * shift_of(carried)
    if graph.variant in ("0", "1"):
        slope = where(is_nan(x), x, int(graph.variant))
    elif graph.variant == "extreme":
        slope = where(shifted.equals(norm), 1 / graph.operand("ties", axes), where(is_nan(norm), norm, 0))
    elif graph.variant == "general":
        slope = any_slope(graph.number("p"), magnitude, carried)
    else:
        slope = _ordinary_slope(graph, shifted / norm)
    vanishes = magnitude.equals(0) if graph.variant in ("0", "1") else magnitude.equals(0) | norm.equals(0)
    upstream = graph.operand("grad_output", axes)
    stores = {"dx": graph.result(scaled(with_sign_of(x, where(vanishes, 0, slope)), upstream))}
    if graph.variant not in ("2", "3", "above-2"):
        return [Map(axes, stores)]
    quick = _ordinary_slope(graph, x / carried) * upstream
    return [Map(axes, stores, shortcut=Shortcut({"dx": graph.result(quick)}, (), (is_nan(quick) | (carried <= 0),)))]
