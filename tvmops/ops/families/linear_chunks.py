"""The entries of `linear_cross_entropy`, and the loop over chunks of rows that launches them."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

from tvmops import dtypes
from tvmops.arrays import device
from tvmops.arrays.array import Array, Slots
from tvmops.arrays.matrix import Matrix
from tvmops.formats.spec import Domain, Entry, Kind, Operand, params, sizes
from tvmops.ops.families import linear_steps as steps
from tvmops.ops.families import products
from tvmops.ops.families.loss import MOST_CLASSES
from tvmops.runtime.places import Address, Place, moved

#: The bytes of logits in a chunk, and fewer where a half type's weight has its gradient summed in float32 as well.
CHUNK_BYTES, SMALL_CHUNK_BYTES = 128 << 20, 30 << 20

_entry = functools.partial(Entry, "linear_cross_entropy")
#: These see nothing but arrays in the type of the arithmetic.
_inner = functools.partial(_entry, types=("float32", "float64"), intermediate_types=("float32",))
_ACCUMULATE, _FACTORS = params(Kind.INTEGER, "accumulate"), params(Kind.ARRAY, "left right result")


def _domain(_: str, variant: str) -> Domain:
    softcap = (0, 0) if variant == "plain" else (sys.float_info.min, sys.float_info.max)
    return {"length": ((1, MOST_CLASSES),), "label_smoothing": ((0, 1),), "softcap": (softcap,)}


KERNELS = LABELS, _LOGITS, _BOTH, _KEPT, _GRADIENT, _COLUMNS, TOTAL, FINISH = (
    _inner(
        "labels",
        (
            *sizes("rows classes"),
            *params(Kind.INTEGER, "ignore_index label_rules counted"),
            *params(Kind.OPERAND, "labels normalizer grad_output"),
            *params(Kind.ARRAY, "weight label row_weight upstream divisor"),
        ),
        steps.labels,
    ),
    _entry("logits", (*products.SHAPE, *_FACTORS), steps.logits),
    _inner(
        "both",
        (
            *sizes("outer length inner"),
            *params(Kind.NUMBER, "label_smoothing logit_scale softcap"),
            *params(Kind.OPERAND, "divisor"),
            *params(Kind.ARRAY, "logits bias weight label row_weight upstream losses dlogits"),
        ),
        steps.both,
        ("plain", "capped"),
        domain=_domain,
    ),
    _entry(
        "kept",
        (*sizes("rows features"), *params(Kind.OPERAND, "label divisor"), *params(Kind.ARRAY, "x kept")),
        steps.kept,
    ),
    _entry("product", (*products.SHAPE, *_ACCUMULATE, *_FACTORS), steps.product, intermediate_types=("float32",)),
    _inner(
        "columns", (*sizes("outer length inner"), *_ACCUMULATE, *params(Kind.ARRAY, "values result")), steps.columns
    ),
    _inner("total", (*sizes("size"), *params(Kind.ARRAY, "losses reduced")), steps.total),
    _entry(
        "finish", (*sizes("size"), *params(Kind.OPERAND, "factor"), *params(Kind.ARRAY, "values result")), steps.finish
    ),
)


class Head(NamedTuple):
    """The layer and the options of its loss. The bias and the class weights are in the type of the arithmetic."""

    dtype: str
    w: Matrix
    bias: Address
    weight: Address
    #: `label_smoothing`, `logit_scale`, and `softcap` or 0.
    options: tuple[float, float, float]


class Rows(NamedTuple):
    """What the entry `LABELS` writes."""

    label: Array
    row_weight: Array
    upstream: Array
    divisor: Array

    @staticmethod
    def new(place: Place, count: int, precision: str) -> Rows:
        each = (device.scratch(place, (count,), dtype) for dtype in ("int32", precision, precision))
        return Rows._make([*each, device.scratch(place, (), "float64")])


def _chunk_rows(rows: int, row_bytes: int, budget: int) -> int:
    """As few chunks as fit, all of about one size."""
    return math.ceil(rows / math.ceil(rows / max(budget // row_bytes, 1))) if rows else 1


def run(place: Place, head: Head, x: Address, known: Rows, losses: Address, gradients: Sequence[Array | None]) -> None:
    """Write each row's loss, unless its address is 0, and the sums of dx, dw and dbias that are not None."""
    dtype, real, (dx, dw, dbias) = head.dtype, dtypes.PRECISION[head.dtype], gradients
    (rows,), classes, features, size = known.label.shape, head.w.rows, head.w.columns, dtypes.ITEMSIZE[real]
    step = _chunk_rows(rows, (classes + features) * size, SMALL_CHUNK_BYTES if dw and dtype != real else CHUNK_BYTES)
    widths = classes, features if dw else 0
    chunk, kept = (device.scratch(place, (min(step, rows), width), real) for width in widths)
    logits, divisor = chunk.contiguous(), known.divisor.operand(())
    # Without rows there is one empty chunk, which makes the gradients 0.
    for first in range(0, max(rows, 1), step):
        count, later = min(step, rows - first), first > 0
        own_x = moved(x, first * features * dtypes.ITEMSIZE[dtype])
        label, *per_row = (moved(array.contiguous(), first * dtypes.ITEMSIZE[array.dtype]) for array in known[:3])
        multiply = place.kernel(_LOGITS, dtype, real)
        multiply(count, features, classes, False, not head.w.column_major, own_x, head.w.address, logits)
        place.kernel(_BOTH, real, real, "capped" if head.options[2] else "plain")(
            *(count, classes, 1, *head.options, *divisor, logits, head.bias, head.weight, label, *per_row),
            *(moved(losses, first * size), logits if dx or dw or dbias else 0),
        )
        if dx:
            result, multiply = moved(dx.contiguous(), first * features * size), place.kernel(_GRADIENT, dtype, real)
            multiply(count, classes, features, False, head.w.column_major, False, logits, head.w.address, result)
        if dw:
            labels: Slots = Operand(label, dtypes.CODE["int32"], 0.0, 1, 1, max(count, 1), 1)  # type: ignore[arg-type]
            place.kernel(_KEPT, dtype, real)(count, features, *labels, *divisor, own_x, kept.contiguous())
            multiply = place.kernel(_GRADIENT, real, real)
            multiply(classes, count, features, True, False, later, logits, kept.contiguous(), dw.contiguous())
        if dbias:
            place.kernel(_COLUMNS, real, real)(1, count, classes, later, logits, dbias.contiguous())
