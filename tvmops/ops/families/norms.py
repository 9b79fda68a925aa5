"""What the norms share: the kernels of the p-norm and of its gradient.

The gradient needs the norm in full, even where it is not a normal number. So the forward pass hands it a *carried*
norm, in the type of the arithmetic: the norm itself, or else its negative times 2⁻⁶⁴ (if large) or 2⁶⁴ (if small).
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import NamedTuple

from tvmops import dtypes
from tvmops.arrays.array import Shape
from tvmops.formats.spec import Domain, Entry, Kind, Usage, params, sizes, usual
from tvmops.lang.field import Field, is_nan, sqrt, where
from tvmops.lang.graph import Axes, Graph, Map, Reduce, Shortcut, Step, largest, total
from tvmops.lang.vector_math import FORMATS, choose, exp2_of_product, log2_of_ratio, power, scaled, with_sign_of

_SPECIAL = {0.0: "0", 1.0: "1", 2.0: "2", 3.0: "3", math.inf: "extreme", -math.inf: "extreme"}
VARIANTS, WIDE = (*dict.fromkeys(_SPECIAL.values()), "above-2", "general"), ("general",)
#: The root multiplies a sum's error by 1/p, and the gradient a norm's by p. Outside this range of |p|, float32
#: arithmetic would not do.
_NARROW_POWERS = (0.5, 256.0)
#: Beyond these, float64 cannot tell the norm from that at the limit, or the exponents would overflow.
_POWER_LIMITS = (1e-300, 1e14)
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


class SmallPower(NamedTuple):
    """A norm is ``base · factor``. Unless it `is_doubtful`, that is `plain`, and a normal number."""

    base: Field
    factor: Field
    plain: Field
    is_doubtful: Field


def small_power(graph: Graph, magnitude: Field, p: Field, over: Axes) -> SmallPower:
    """For p of 2 or 3: the plain sum, and two more passes only where that overflowed or lost terms."""

    def raised(value: Field) -> Field:
        return value * value if graph.variant == "2" else value * value * value

    def root_of(powers: Field) -> Field:
        if graph.variant == "2":
            return sqrt(powers.astype(graph.precision)).astype("float64")
        return where(_is_ordinary(powers), power(powers, 1 / p), powers)

    plain = total(raised(magnitude), over)
    floor = graph.integer("length").astype("float64") * (4 * FORMATS[graph.precision].smallest)
    doubtful = (plain < floor) | (plain > FORMATS[graph.precision].largest)
    peak = _peak(magnitude, p, over, doubtful)
    rescaled = doubtful & _is_ordinary(peak)
    root = root_of(where(rescaled, total(raised(magnitude / peak), over, rescaled), plain))
    # Scaling by the peak comes last, so that the carried norm can shift it first.
    return SmallPower(where(rescaled, peak.astype("float64"), root), where(rescaled, root, 1), root_of(plain), doubtful)


def _share_of(peak: Field, magnitude: Field) -> Field:
    """Their quotient within 1.2e-7, with no division for each element. The shift keeps the reciprocal normal."""
    shift = choose(peak > 1, 2.0**-32, 2.0**32, peak.dtype)
    return magnitude * shift * (1 / (peak * shift))


def _any_power(graph: Graph, magnitude: Field, p: Field, over: Axes) -> tuple[Field, ...]:
    """``peak · (Σ (|x| / peak)ᵖ)^(1/p)``, whose terms are at most 1."""
    peak = _peak(magnitude, p, over)
    if graph.variant == "above-2":
        # A ratio that underflows has a power that does too, so the plain quotient will do.
        terms = power(_share_of(peak, magnitude) if graph.is_lean else magnitude / peak, p, is_small=True)
    else:
        terms = where(_is_ordinary(magnitude), exp2_of_product(p, *log2_of_ratio(magnitude, peak)), 0)
    half_root = where(_is_ordinary(peak), power(total(terms, over), 0.5 / p), 1)
    return peak.astype("float64"), half_root, half_root


def reduction(graph: Graph, x: Field) -> Reduce:
    """The norm over the second axis: rounded, carried, and in float64 for a further reduction."""
    p, magnitude, over, shortcut = graph.number("p"), abs(x), x.axes[1:2], None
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
        base, *factors, plain, is_doubtful = small_power(graph, magnitude, p, over)
        stores = {"norm": graph.result(plain), "carried": plain.astype(graph.precision), "exact": plain}
        shortcut = Shortcut(stores, (), (is_doubtful,))
    return Reduce(x.axes, _results(graph, base, *factors), shortcut=shortcut)


def _forward(graph: Graph) -> list[Step]:
    return [reduction(graph, graph.array("x", graph.axes("outer length inner")))]


def _settle(graph: Graph) -> list[Step]:
    """The rounded and the carried form of float64 norms, which end a chain of reductions."""
    axes = graph.axes("size")
    forms = _results(graph, graph.operand("exact", axes, "float64"))
    return [Map(axes, {name: forms[name] for name in ("norm", "carried")})]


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
        slope = power(abs(ratio), graph.number("p") - 1, is_small=True)
        return where(abs(ratio) > 0, with_sign_of(ratio, slope), ratio)
    return ratio * abs(ratio) if graph.variant == "3" else ratio


def _gradient(graph: Graph) -> list[Step]:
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


def _domain(precision: str, variant: str) -> Domain:
    if variant == "above-2":
        return {"p": ((2, _NARROW_POWERS[1]),)}
    if variant != "general":
        return {"p": tuple((p, p) for p, special in _SPECIAL.items() if special == variant)}
    low, high = _POWER_LIMITS if precision == "float64" else _NARROW_POWERS
    return {"p": ((low, high), (-high, -low))}


_P, _SIZE = params(Kind.NUMBER, "p"), sizes("size")
FORWARD, GRADIENT, SETTLE = (
    Entry(
        "p_norm",
        "forward",
        (*sizes("outer length inner"), *_P, *params(Kind.ARRAY, "x norm carried exact")),
        _forward,
        VARIANTS,
        WIDE,
        domain=_domain,
        intermediate_types=("float64",),
        usages=usual(),
    ),
    Entry(
        "p_norm",
        "gradient",
        (*_SIZE, *_P, *params(Kind.OPERAND, "carried grad_output ties"), *params(Kind.ARRAY, "x dx")),
        _gradient,
        VARIANTS,
        WIDE,
        domain=_domain,
        usages=usual(Usage(single=("ties",), wide=("carried",), repeated=("carried", "grad_output"))),
    ),
    Entry(
        "p_norm",
        "settle",
        (*_SIZE, *params(Kind.OPERAND, "exact"), *params(Kind.ARRAY, "norm carried")),
        _settle,
        WIDE,
        WIDE,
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
    if len(axes) == len(shape):
        return [(1, math.prod(shape), 1)]
    if len(axes) == 1 and shape[at := min(axes)] != 1:
        return [(math.prod(shape[:at]), shape[at], math.prod(shape[at + 1 :]))]
    left = list(shape)
    found: list[Shape] = []
    present = (axis for axis, size in enumerate(shape) if size != 1)
    runs = [list(run) for reduced, run in itertools.groupby(present, axes.__contains__) if reduced]
    for run in sorted(runs, key=lambda run: -math.prod(shape[axis] for axis in run)):
        first, end = run[0], run[-1] + 1
        found.append((math.prod(left[:first]), math.prod(left[first:end]), math.prod(left[end:])))
        left[first:end] = [1] * (end - first)
    return found or [(1, 1, math.prod(shape))]
