"""Elementary functions as tensor expressions. TVM's own become one libm call an element; these vectorise.

Each takes float32 or float64 fields. Its error bounds, given in that order, are held by a test that sweeps it.

Where the dialect has them, float32 takes NVIDIA's approximations. The PTX manual gives their errors: 2 units in the
last place for ``2ˣ``, 1 for ``1 / x``, and 2⁻²² absolute for ``log₂ x`` near 1. Each bound says what they add to it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tvmops.lang import coefficients, dialect
from tvmops.lang.field import Field, at_least, at_most, call, constant, fma, is_nan, where

LOG2_E = math.log2(math.e)
LOG2_E_REST = 2.0355273740931033e-17  # log₂ e minus its nearest float64


class Format(NamedTuple):
    """The layout of a binary floating-point type."""

    signed: str
    unsigned: str
    fraction_bits: int
    bias: int

    @property
    def smallest(self) -> float:
        """The smallest normal number."""
        return math.ldexp(1, 1 - self.bias)

    @property
    def largest(self) -> float:
        return math.ldexp(2 - math.ldexp(1, -self.fraction_bits), self.bias)

    @property
    def infinity_bits(self) -> int:
        return (2 * self.bias + 1) << self.fraction_bits

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer n, and leaves ``n + bias`` in the lowest bits."""
        return 1.5 * 2.0**self.fraction_bits + self.bias


FORMATS = {"float32": Format("int32", "uint32", 23, 127), "float64": Format("int64", "uint64", 52, 1023)}


def polynomial(table: Mapping[str, tuple[float, ...]], x: Field) -> Field:
    """One of `coefficients`, at `x`."""
    first, second, *rest = table[x.dtype]
    value = fma(x, first, second)
    for coefficient in rest:
        value = fma(value, x, coefficient)
    return value


def _exp2(rounded: Field, remainder: Field) -> Field:
    """``2^(n + remainder)``, from ``n + rounder``. The ends of the range of n give exactly 0 and infinity."""
    form = FORMATS[rounded.dtype]
    scale = (rounded.view(form.unsigned) << form.fraction_bits).view(rounded.dtype)
    if dialect.approximates(remainder.dtype):
        return call("approximate_exp2", remainder) * scale
    return fma(remainder, polynomial(coefficients.EXP2, remainder), 1) * scale


def corrected_exp(x: Field, exponent: Field) -> Field:
    """``eˣ`` within 3.6e-7: the hardware's power of two, for a finite `exponent` that is ``x·log₂ e`` rounded."""
    ln2, rough = float(np.float32(math.log(2))), call("approximate_exp2", exponent)
    return fma(rough, fma(exponent, ln2 - math.log(2), fma(exponent, -ln2, x)), rough)


def exp_of_minus(x: Field, coarse: bool = False) -> Field:
    """``e^-x`` for ``x ≥ 0``, within 3e-7 and 3e-16 relative. Results below the normal numbers may be 0.

    Approximated, it is within 3.6e-7. If it may be `coarse`, the exponent is rounded, which adds ``7.3e-8·x``.
    """
    form = FORMATS[x.dtype]
    high = float(np.dtype(x.dtype).type(LOG2_E))
    if coarse and dialect.approximates(x.dtype):
        return call("approximate_exp2", x * -high)
    x = at_most(x, form.bias / LOG2_E)
    if dialect.approximates(x.dtype):
        return corrected_exp(-x, x * -high)
    rounded = fma(x, -high, form.rounder)
    return _exp2(rounded, fma(x, high - LOG2_E - LOG2_E_REST, fma(x, -high, form.rounder - rounded)))


def exp2_of_product(factor: Field, major: Field, minor: Field, coarse: bool = False, is_small: bool = False) -> Field:
    """``2^(factor·(major + minor))``, for finite terms and a `factor` of their type or of float64.

    The product with `major` is not rounded, so the relative error does not grow with it: it is within
    ``(3 + |factor·minor|)·1e-7`` and ``(3 + |factor·minor|)·2e-16``. Results in the highest binade may be infinite,
    and those below the normal numbers 0. Approximated, it loses 4e-8 more. If it may be `coarse`, the product is
    rounded, which adds 4.2e-8 for each unit of it. A result that `is_small` is known not to overflow.
    """
    form = FORMATS[major.dtype]
    high = factor.astype(major.dtype)
    rest = high * minor
    if major.dtype != factor.dtype:
        rest = fma((factor - high.astype("float64")).astype(major.dtype), major, rest)
    if coarse and dialect.approximates(major.dtype):
        return call("approximate_exp2", fma(high, major, rest))
    exponent = at_least(fma(high, major, rest), -form.bias)
    rounded = (exponent if is_small else at_most(exponent, form.bias + 1)) + form.rounder
    remainder = at_least(fma(high, major, form.rounder - rounded) + rest, -1)
    return _exp2(rounded, remainder if is_small else at_most(remainder, 1))


def _share_of_one(decay: Field, coarse: bool = False) -> Field:
    """``1 / (1 + decay)``, for a decay in ``[0, 1]``. Unless it may be `coarse`, a decay of 0 gives exactly 1."""
    whole = 1 + decay
    if not dialect.approximates(decay.dtype):
        return 1 / whole
    rough = call("approximate_reciprocal", whole)
    return rough if coarse else fma(fma(-whole, rough, 1), rough, rough)


def tanh(x: Field) -> tuple[Field, Field]:
    """``tanh x`` and its derivative, each within 1e-6 and 1e-15 relative. The latter may underflow to 0."""
    twice = 2 * abs(x)
    decay, exponent = exp_of_minus(twice), twice * -LOG2_E
    less_one = where(exponent < -0.5, decay - 1, exponent * polynomial(coefficients.EXP2, exponent))
    share = _share_of_one(decay)
    return with_sign_of(x, -less_one * share), 4 * decay * share * share


def log1p(x: Field) -> Field:
    """``log(1 + x)`` for x in ``[0, 1]``, within 4e-7 and 5e-16 relative."""
    return x * polynomial(coefficients.LOG1P, x)


class Logistic(NamedTuple):
    """The parts that σ and softplus of ``±x`` are made of. None of them cancels or overflows."""

    magnitude: Field
    #: e^-|x|
    decay: Field
    #: σ(|x|), σ(-|x|) and sp(-|x|)
    high: Field
    low: Field
    tail: Field


def logistic(x: Field, coarse: bool = False) -> Logistic:
    """The parts of `x`, in float32 within 8e-7 relative.

    If they may be `coarse`, approximated ones are within ``2e-6 + 7.3e-8·|x|``.
    """
    magnitude = abs(x)
    decay = exp_of_minus(magnitude, coarse)
    if x.dtype == "float32" and not dialect.is_lean():
        # A CPU waits for its multipliers. With powers of both numbers, the logarithm needs six terms and not eight.
        low = decay / (1 + decay)
        tail = fma(
            low, polynomial(coefficients.LOG1P_IN_SHARE, low), decay * polynomial(coefficients.LOG1P_IN_E, decay)
        )
        return Logistic(magnitude, decay, 1 - low, low, tail)
    high = _share_of_one(decay, coarse)
    is_coarse = coarse and dialect.approximates(x.dtype)
    tail = decay * polynomial(coefficients.COARSE_LOG1P, decay) if is_coarse else log1p(decay)
    return Logistic(magnitude, decay, high, decay * high, tail)


def _split(x: Field) -> tuple[Field, Field]:
    """Normal ``x > 0`` as ``2^exponent · mantissa``, with an integer exponent and the mantissa in ``[√½, √2)``."""
    form = FORMATS[x.dtype]
    bits = x.view(form.signed)
    exponent = (bits - int(np.array(math.sqrt(0.5), x.dtype).view(form.signed))) >> form.fraction_bits
    return exponent.astype("int32"), (bits - (exponent << form.fraction_bits)).view(x.dtype)


def split_any(x: Field) -> tuple[Field, Field]:
    """`_split`, for a subnormal number too."""
    form = FORMATS[x.dtype]
    subnormal = x < form.smallest
    exponent, mantissa = _split(where(subnormal, x * 2.0**form.fraction_bits, x))
    return where(subnormal, exponent - form.fraction_bits, exponent), mantissa


def log2_near_one(x: Field, for_power: bool = False) -> Field:
    """``log₂ x``, for a mantissa from `split_any`. One `for_power` need only have a small absolute error."""
    if for_power and dialect.approximates(x.dtype):
        return call("approximate_log2", x)
    offset = x - 1
    return offset * polynomial(coefficients.LOG2, offset)


def log2(x: Field, for_power: bool = False) -> tuple[Field, Field]:
    """``log₂ x`` for normal ``x > 0``, as a whole number and a part within ±½.

    The error of that part is within 4e-7 and 5e-16 relative. Other inputs, NaN too, give some finite value.
    """
    exponent, mantissa = _split(x)
    return exponent.astype(x.dtype), log2_near_one(mantissa, for_power)


def log2_of_ratio(x: Field, y: Field) -> tuple[Field, Field]:
    """``log₂(x / y)`` in the form of `log2`, within 3e-7 and 4e-16 absolute, for any finite ``x, y > 0``."""
    (x_exponent, x_mantissa), (y_exponent, y_mantissa) = split_any(x), split_any(y)
    exponent, mantissa = _split(x_mantissa / y_mantissa)
    return (x_exponent - y_exponent + exponent).astype(x.dtype), log2_near_one(mantissa)


def power(x: Field, exponent: Field, is_small: bool = False) -> Field:
    """``x^exponent`` for normal ``x > 0``, within ``(3 + 2·|exponent|)·1e-7`` and ``·2e-16`` relative.

    Approximated, it loses 4e-8 more. A result that `is_small` is known not to overflow.
    """
    return exp2_of_product(exponent, *log2(x, for_power=True), is_small=is_small)


def times(coefficient: Field, value: Field) -> Field:
    """The product with ``value ≥ 0``, where 0 times infinity is 0 and 0 times NaN is NaN."""
    return coefficient * at_most(value, where(coefficient.equals(0), 0, constant(math.inf, value.dtype)))


def scaled(a: Field, b: Field) -> Field:
    """The product, where 0 on either side wins over infinity of either sign, but not over NaN."""
    # Each form has one comparison for an element, because AVX2 is slow to combine several.
    if len(a.axes) != len(b.axes):
        outer, inner = sorted((a, b), key=lambda factor: len(factor.axes))
        # The size of `inner` that would make the product NaN. Nothing equals NaN, which stands for no such size.
        vanishing = where(outer.equals(0), math.inf, choose(abs(outer).equals(math.inf), 0, math.nan, outer.dtype))
        return where(abs(inner).equals(vanishing), 0, a * b)
    # For 0 times infinity the sum is infinite, and is clamped to 0. For a NaN factor it stays NaN.
    product = a * b
    return where(is_nan(product), at_most(abs(a + b), 0), product)


def finite(x: Field) -> Field:
    """``x ≥ 0``, with the largest number in place of infinity."""
    return at_most(x, FORMATS[x.dtype].largest)


def with_sign_of(x: Field, value: Field) -> Field:
    """`value`, negated where the sign bit of `x` is set."""
    form = FORMATS[x.dtype]
    sign = x.view(form.signed) & -(1 << (8 * np.dtype(x.dtype).itemsize - 1))
    return (value.view(form.signed) ^ sign).view(x.dtype)


def masked(value: Field, is_zero: Field) -> Field:
    """`value`, or 0 where a condition holds for a whole row. On AVX2, `where` is slow with such a condition."""
    signed = FORMATS[value.dtype].signed
    return (value.view(signed) & choose(is_zero, 0, -1, signed)).view(value.dtype)


def choose(condition: Field, yes: float, no: float, dtype: str) -> Field:
    """`where`, for two plain numbers."""
    return where(condition, yes, constant(no, dtype))
