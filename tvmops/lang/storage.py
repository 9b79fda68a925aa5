"""Conversions between the types in memory and the types of arithmetic.

Half types are stored as uint16, because not every target has them.
"""

from __future__ import annotations

from tvmops import dtypes
from tvmops.lang import dialect
from tvmops.lang.field import Field, call, is_nan, where

#: Stands for the unsigned labels beyond int64, which would wrap around to a negative ``ignore_index``. It is short of
#: the largest int64, since that is a natural ``ignore_index`` too.
_HUGE_LABEL = 2**63 - 2**40


def stored_as(dtype: str) -> str:
    """The type that kernels load and store for elements of `dtype`."""
    return "uint16" if dtype in dtypes.HALVES else "uint8" if dtype == "bool" else dtype


def decode(stored: Field, dtype: str, precision: str) -> Field:
    """Stored elements of `dtype`, as numbers of type `precision`."""
    if dtype == "float16":
        stored = stored.view("float16").astype("float32")
    elif dtype == "bfloat16":
        stored = (stored.astype("uint32") << 16).view("float32")
    elif dtype == "bool":
        stored = where(stored > 0, 1, stored)
    elif (dtype, precision) == ("uint64", "int64"):
        stored = where(stored.view("int64") < 0, _HUGE_LABEL, stored.view("int64"))
    return stored.astype(precision)


def encode(value: Field, dtype: str, may_flush: bool = False) -> Field:
    """`value`, rounded to the nearest `dtype`, as it is stored. If it `may_flush`, a subnormal float32 may give 0."""
    if dtype not in dtypes.HALVES:
        return value.astype(dtype)
    single = value.astype("float32")
    if dialect.is_lean() or (dtype == "bfloat16" and may_flush and dialect.rounds_to_bfloat16()):
        return call(f"float32_to_{dtype}", single, dtype="uint16")
    if dtype == "float16":
        return single.astype("float16").view("uint16")
    # TVM's own cast lets the rounding carry out of a NaN's payload, which gives 0 or infinity.
    bits = where(is_nan(single), 0x7FC00000, single.view("uint32"))
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("uint16")
