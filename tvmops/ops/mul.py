"""The matrix product of two arrays that are flattened to matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tvmops import dtypes, frameworks
from tvmops.frameworks.array import Array
from tvmops.frameworks.call import Call, Inputs, Saved
from tvmops.frameworks.public import public
from tvmops.ops import checks, matrix, operands
from tvmops.ops.matrix import Matrix
from tvmops.ops.output import Output, needs_and_outs
from tvmops.runtime.spec import Entry, Kind, params, sizes

_SIZES = (*sizes("rows depth columns"), *params(Kind.INTEGER, "left_transposed right_transposed"))
ENTRIES = (_PRODUCT,) = (
    Entry("mul", "forward", (*_SIZES, *params(Kind.NUMBER, "scale"), *params(Kind.ARRAY, "left right result"))),
)


def _split(function: str, name: str, array: Array, value: Any) -> int:
    rank = len(array.shape)
    if rank < 2:
        raise checks.bad_value(function, name, f"has shape {array.shape}", "at least two axes")
    split = checks.integer(function, f"{name}_num_col_dims", value)
    if not 1 <= split < rank:
        expected = f"an integer from 1 to {rank - 1}, as {name} has shape {array.shape}"
        raise checks.bad_value(function, f"{name}_num_col_dims", f"is {split}", expected)
    return split


class _Mul(Call):
    inputs = ("x", "y")
    differentiable = 2
    #: An upstream gradient that is one number. It multiplies the sums, so that a half type never has to hold it.
    scale = 1.0

    def prepare(self, name: str, x: Any, y: Any, x_split: Any, y_split: Any, target: Any) -> tuple[Array, Array]:
        left = frameworks.autocast(checks.floats(name, "x", x), "lower")
        self.name, self.place = name, checks.place(name, target, "x", left)
        right = matrix.other_factor(name, "y", y, left)
        self.splits = a, b = _split(name, "x", left, x_split), _split(name, "y", right, y_split)
        columns, rows = math.prod(left.shape[a:]), math.prod(right.shape[:b])
        if columns != rows:
            came, expected = (
                f"of shape {right.shape} flattens to {rows} rows",
                f"{columns}, the columns of x {left.shape}",
            )
            raise checks.bad_value(name, "y", came, expected)
        self.dtype, self.shape = left.dtype, left.shape[:a] + right.shape[b:]
        return left, right

    def _multiply(self, left: Matrix, right: Matrix, result: Output) -> None:
        self.place.kernel(_PRODUCT, self.dtype, dtypes.PRECISION[self.dtype])(
            *(left.rows, left.columns, right.columns, left.column_major, right.column_major),
            *(self.scale, left.address, right.address, result.address),
        )

    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        inputs = self.here(inputs)
        result = Output(self.name, inputs[0], self.shape, self.dtype, out, inputs)
        self._multiply(matrix.of(inputs[0], self.splits[0]), matrix.of(inputs[1], self.splits[1]), result)
        return result.deliver()

    def backward(
        self, grad_output: Array, saved: Saved, needs: Sequence[bool], outs: Sequence[Any] = (None, None)
    ) -> tuple[Any, ...]:
        (x, y), (a, b), grad_output = self.here(saved()), self.splits, self.take("grad_output", grad_output)
        dx, dy = (
            Output(self.name, x, like.shape, self.dtype, out, (x, y, grad_output)) if needed else None
            for like, out, needed in zip((x, y), outs, needs, strict=True)
        )
        if dx or dy:
            upstream = matrix.of(grad_output, a)
        if dx:
            self._multiply(upstream, matrix.of(y, b).transposed(), dx)
        if dy:
            self._multiply(matrix.of(x, a).transposed(), upstream, dy)
        return dx and dx.deliver(), dy and dy.deliver()


@public
def mul(
    x: Any, y: Any, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1, target: str | None = None, out: Any = None
) -> Any:
    """The product of x and y, each read as a matrix whose rows are its first ``*_num_col_dims`` axes.

    With a and b for those two numbers, the result has the shape ``x.shape[:a] + y.shape[b:]``.

    >>> mul(np.ones((2, 3, 4)), np.ones((12, 2)))
    array([[12., 12.],
           [12., 12.]])
    """
    call = _Mul()
    return frameworks.run(call, call.prepare("mul", x, y, x_num_col_dims, y_num_col_dims, target), out)


@public
def mul_grad(
    grad_output: Any,
    x: Any,
    y: Any,
    *,
    x_num_col_dims: int = 1,
    y_num_col_dims: int = 1,
    needs: tuple[bool, bool] = (True, True),
    target: str | None = None,
    out: Any = None,
) -> tuple[Any, Any]:
    """The gradients of `mul`: ``dx = grad_output·yᵀ`` and ``dy = xᵀ·grad_output``, in the shapes of x and y.

    One that `needs` leaves out is None, and costs nothing. `out` is a pair, in which None asks for a new array.

    >>> mul_grad([[1.0]], [[1.0, 2.0]], [[3.0], [4.0]], needs=(True, False))
    (array([[3., 4.]]), None)
    """
    call = _Mul()
    inputs = call.prepare("mul_grad", x, y, x_num_col_dims, y_num_col_dims, target)
    frameworks.refuse_tracked(call.name, call.inputs, inputs)
    wanted, outs = needs_and_outs(call.name, needs, out, 2, "dx and dy")
    upstream, call.scale = operands.full_grad_output(call.name, grad_output, call.place, call.shape, call.dtype)
    dx, dy = call.backward(upstream, lambda: inputs, wanted, outs)
    return dx, dy
