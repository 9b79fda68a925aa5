"""The functions of a formula: see `tvmops.elementwise` and `tvmops.rowwise`. Its submodules are private."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from tvmops.errors import FormulaError as _FormulaError
from tvmops.errors import also as _also
from tvmops.lang.functions import (
    PerRow,
    atan,
    column,
    columns,
    erf,
    exp,
    expm1,
    log,
    log1p,
    logsumexp,
    max,
    maximum,
    mean,
    minimum,
    per_row,
    rsqrt,
    sigmoid,
    sign,
    softplus,
    sqrt,
    stop_gradient,
    sum,
    take,
    tanh,
    where,
)
from tvmops.lang.values import instead_of as _instead_of

__all__ = [
    "PerRow",
    "atan",
    "column",
    "columns",
    "erf",
    "exp",
    "expm1",
    "log",
    "log1p",
    "logsumexp",
    "max",
    "maximum",
    "mean",
    "minimum",
    "per_row",
    "rsqrt",
    "sigmoid",
    "sign",
    "softplus",
    "sqrt",
    "stop_gradient",
    "sum",
    "take",
    "tanh",
    "where",
]

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise _also(_FormulaError(f"there is no lang.{name}; write {_instead_of(name)}"), AttributeError)
