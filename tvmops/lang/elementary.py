"""The functions of `tvmops.lang` on fields, for any input. `tvmops.lang.primitives` has their error bounds."""

from __future__ import annotations

import math

import numpy as np

from tvmops.lang import coefficients, dialect, vector_math
from tvmops.lang.field import Field, Value, at_least, at_most, call, constant, fma, is_nan, sqrt, where
from tvmops.lang.graph import Axes, largest
from tvmops.lang.vector_math import FORMATS, LOG2_E, LOG2_E_REST, choose, polynomial, with_sign_of

_LN2 = math.log(2)
#: Whole exponents up to this are multiplied out.
_MOST_FACTORS = 8


def rounded(x: Field) -> Field:
    """`x`, for a sum. LLVM would fuse a product into that, and ``a·b - a·b`` would then not be 0."""
    return x + 0 if x.operation == "*" else x


def _roughly_over(a: Value, b: Field) -> Field:
    """``a / b`` for a normal b, where an error of 2.4e-7 in that does no harm."""
    return a * call("approximate_reciprocal", b) if dialect.approximates(b.dtype) else a / b


def _exp_parts(x: Field) -> tuple[Field, Field]:
    """h and r with ``eˣ = 2h·2ʳ``. Half the power of two leaves room for the highest binade."""
    form = FORMATS[x.dtype]
    high, rounder = float(np.dtype(x.dtype).type(LOG2_E)), form.rounder - 1
    x = at_most(at_least(x, (1 - form.bias) * _LN2), (form.bias + 1.25) * _LN2)
    whole = fma(x, high, rounder)
    remainder = fma(x, LOG2_E - high + LOG2_E_REST, fma(x, high, rounder - whole))
    half = (whole.view(form.unsigned) << form.fraction_bits).view(x.dtype)
    return half, remainder


def _exp2_less_one(x: Field) -> Field:
    return x * polynomial(coefficients.EXP2, x)


def exp(x: Field) -> Field:
    if dialect.approximates(x.dtype):
        # With the exponent held just below overflow, it is the correction that makes a larger result infinite.
        x = at_least(x, -88)
        return vector_math.corrected_exp(x, at_most(x * LOG2_E, float(np.nextafter(np.float32(128), np.float32(0)))))
    half, remainder = _exp_parts(x)
    return fma(_exp2_less_one(remainder), 2, 2) * half


def expm1(x: Field) -> Field:
    half, remainder = _exp_parts(x)
    return 2 * fma(half, _exp2_less_one(remainder), half - 0.5)


def log2_parts(x: Field, for_power: bool = False) -> tuple[Field, Field]:
    """`vector_math.log2` for any finite ``x > 0``."""
    exponent, mantissa = vector_math.split_any(x)
    return exponent.astype(x.dtype), vector_math.log2_near_one(mantissa, for_power)


def _at_the_ends(x: Field, logarithm: Field) -> Field:
    return where(x > 0, where(x < math.inf, logarithm, x), choose(x.equals(0), -math.inf, math.nan, x.dtype))


def log(x: Field, parts: tuple[Field, Field]) -> Field:
    """`parts` are the `log2_parts` of x, or of its magnitude."""
    return _at_the_ends(x, (parts[0] + rounded(parts[1])) * _LN2)


def log1p(x: Field) -> Field:
    whole = 1 + rounded(x)
    exponent, part = vector_math.log2(whole)
    # The second term is what rounding the sum has lost.
    return _at_the_ends(whole, fma(exponent + rounded(part), _LN2, _roughly_over(rounded(x) - (whole - 1), whole)))


def erf(x: Field) -> Field:
    near, far = at_most(abs(x), 1), at_most(abs(x), 6)
    tail = vector_math.exp_of_minus(far * polynomial(coefficients.ERFC, far - 2))
    return with_sign_of(x, where(far < 1, near * polynomial(coefficients.ERF, near * near), 1 - tail))


def atan(x: Field) -> Field:
    is_steep = abs(x) > 1
    small = where(is_steep, _roughly_over(1, abs(x)), abs(x))
    angle = small * polynomial(coefficients.ATAN, small * small)
    return with_sign_of(x, where(is_steep, math.pi / 2 - rounded(angle), angle))


def sign(x: Field) -> Field:
    return where(abs(x) > 0, with_sign_of(x, constant(1, x.dtype)), x)


def _has_extremes(x: Field) -> bool:
    return dialect.is_lean() and x.dtype == "float32"


def maximum(a: Field, b: Field) -> Field:
    return call("at_least", a, b) if _has_extremes(a) else where(is_nan(b), b, at_least(a, b))


def minimum(a: Field, b: Field) -> Field:
    return call("at_most", a, b) if _has_extremes(a) else where(is_nan(b), b, at_most(a, b))


def simple_power(x: Field, exponent: float) -> Field | None:
    """``x^exponent`` by products and roots, or None for an exponent that needs `power`."""
    if exponent in (0.5, -0.5):
        return sqrt(x) if exponent > 0 else 1 / sqrt(x)
    if not (abs(exponent) <= _MOST_FACTORS and exponent == int(exponent)):
        return None
    if not exponent:
        return constant(1, x.dtype)
    result = base = x if exponent > 0 else 1 / x
    for bit in f"{abs(int(exponent)):b}"[1:]:
        result = result * result * base if bit == "1" else result * result
    return result


def power(x: Field, parts: tuple[Field, Field], exponent: Field) -> Field:
    """``x^exponent``, given the `log2_parts` of its magnitude. The exponent has its type or float64."""
    form, real, shift = FORMATS[x.dtype], x.dtype, 2.0 ** FORMATS[exponent.dtype].fraction_bits
    # With `shift` added, the units of the exponent are the lowest bit.
    units = at_most(abs(exponent), shift)
    is_whole, is_odd = (
        ((units + shift) - shift).equals(units),
        ((units + shift).view(FORMATS[exponent.dtype].signed) & 1) > 0,
    )
    size = vector_math.exp2_of_product(at_most(at_least(exponent, -1e30), 1e30), *parts)
    size = where(x < choose(is_whole, -math.inf, 0, real), math.nan, size)

    def limit(rising: float, falling: float) -> Field:
        return where(exponent > 0, rising, where(exponent < 0, falling, exponent + 1)).astype(real)

    unbounded = where(is_nan(x), x, limit(math.inf, 0))
    size = where(abs(x) < math.inf, where(x.equals(0), limit(0, math.inf), size), unbounded)
    odd_sign = (x.view(form.signed) & choose(is_whole & is_odd, -1, 0, form.signed)).view(real)
    return where(exponent.equals(0), 1, where(x.equals(1), 1, with_sign_of(odd_sign, size)))


def peak(x: Field, over: Axes) -> Field:
    """The maximum, which misses a NaN whose sign bit is set.

    With a negative number's bits flipped, and a positive one's sign, bits order as numbers do.
    """
    form, width = FORMATS[x.dtype], 8 * np.dtype(x.dtype).itemsize
    top, bits = -(1 << (width - 1)), x.view(form.signed)
    key = largest((bits ^ ((bits >> (width - 1)) | top)).view(form.unsigned), over).view(form.signed)
    return (key ^ (((key ^ -1) >> (width - 1)) | top)).view(x.dtype)
