"""The matrix product of two arrays that are flattened to matrices. Its gradients have one factor transposed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tvmops.arrays import adapters, matrix, operands, validate
from tvmops.arrays.array import Array, Inputs
from tvmops.arrays.matrix import Matrix
from tvmops.arrays.output import Output, needs_and_outs
from tvmops.ops.declaration import Floats, declare
from tvmops.ops.families import products
from tvmops.tracing.call import Call, Saved


def _split(function: str, name: str, array: Array, split: int) -> int:
    rank = len(array.shape)
    if rank < 2:
        raise validate.bad_value(function, name, f"has shape {array.shape}", "at least two axes")
    if not 1 <= split < rank:
        expected = f"an integer from 1 to {rank - 1}, as {name} has shape {array.shape}"
        raise validate.bad_value(function, f"{name}_num_col_dims", f"is {split}", expected)
    return split


class _Mul(Call):
    inputs = ("x", "y")
    differentiable = 2
    #: An upstream gradient that is one number. It multiplies the sums, so that a half type never has to hold it.
    scale = 1.0

    def prepare(self, x: Floats, y: Floats, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Inputs:
        """The product of x and y, each read as a matrix whose rows are its first ``*_num_col_dims`` axes.

        With a and b for those two numbers, the result has the shape ``x.shape[:a] + y.shape[b:]``.

        >>> mul(np.ones((2, 3, 4)), np.ones((12, 2)))
        array([[12., 12.],
               [12., 12.]])
        """
        name, left = self.name, adapters.autocast(x, "lower")
        self.locate("x", left)
        right = matrix.other_factor(name, "y", y, left)
        self.splits = a, b = _split(name, "x", left, x_num_col_dims), _split(name, "y", right, y_num_col_dims)
        columns, rows = math.prod(left.shape[a:]), math.prod(right.shape[:b])
        if columns != rows:
            came, expected = (
                f"of shape {right.shape} flattens to {rows} rows",
                f"{columns}, the columns of x {left.shape}",
            )
            raise validate.bad_value(name, "y", came, expected)
        self.dtype, self.shape = left.dtype, left.shape[:a] + right.shape[b:]
        return left, right

    def _multiply(self, left: Matrix, right: Matrix, result: Output) -> None:
        products.multiply(self.place, self.dtype, left, right, self.scale, result)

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

    def gradient(self, inputs: Inputs, out: Any, grad_output: Any, *, needs: tuple[bool, bool] = (True, True)) -> Any:
        wanted, outs = needs_and_outs(self.name, needs, out, 2, "dx and dy")
        upstream, self.scale = operands.full_grad_output(self.name, grad_output, self.place, self.shape, self.dtype)
        return self.backward(upstream, lambda: inputs, wanted, outs)


mul, mul_grad = declare(
    "mul",
    _Mul,
    (products.SCALED,),
    grad="""The gradients of `mul`: ``dx = grad_output·yᵀ`` and ``dy = xᵀ·grad_output``, in the shapes of x and y.

    One that `needs` leaves out is None, and costs nothing. `out` is a pair, in which None asks for a new array.

    >>> mul_grad([[1.0]], [[1.0, 2.0]], [[3.0], [4.0]], needs=(True, False))
    (array([[3., 4.]]), None)
    """,
)
