"""The matrix product of two arrays that are flattened to matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tvmops import dtypes, frameworks
from tvmops.frameworks import device
from tvmops.frameworks.array import Array
from tvmops.frameworks.call import Call, Inputs, Saved
from tvmops.frameworks.eager import public
from tvmops.ops import checks
from tvmops.ops.output import Output
from tvmops.runtime.places import HOST, Address
from tvmops.runtime.spec import Entry, Kind, params, sizes

_SIZES = (*sizes("rows depth columns"), *params(Kind.INTEGER, "left_transposed right_transposed"))
ENTRIES = (_PRODUCT,) = (
    Entry("mul", "forward", (*_SIZES, *params(Kind.NUMBER, "scale"), *params(Kind.ARRAY, "left right result"))),
)


class _Matrix(NamedTuple):
    address: Address
    rows: int
    columns: int
    column_major: bool

    def transposed(self) -> _Matrix:
        return _Matrix(self.address, self.columns, self.rows, not self.column_major)


def _matrix(array: Array, split: int) -> _Matrix:
    """`array` with the axes before `split` as rows. It is copied only if it is in neither order."""
    rows, columns = math.prod(array.shape[:split]), math.prod(array.shape[split:])
    if array.address is None and (address := array.column_major(split)) is not None:
        return _Matrix(address, rows, columns, True)
    return _Matrix(array.contiguous(), rows, columns, False)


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
        right = frameworks.autocast(checks.floats(name, "y", y), "lower")
        if right.dtype != left.dtype:
            raise checks.bad_type(name, "y", f"holds {right.dtype}", f"{left.dtype}, as x does")
        if right.tracked and right.place.device is not left.place.device:
            came = f"is on {right.place.device.name} and requires a gradient"
            raise checks.bad_value(name, "y", came, f"it on {left.place.device.name}, as x is")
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

    def _multiply(self, left: _Matrix, right: _Matrix, result: Output) -> None:
        self.place.kernel(_PRODUCT, self.dtype, dtypes.PRECISION[self.dtype])(
            *(left.rows, left.columns, right.columns, left.column_major, right.column_major),
            *(self.scale, left.address, right.address, result.address),
        )

    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        inputs = self.here(inputs)
        result = Output(self.name, inputs[0], self.shape, self.dtype, out, inputs)
        self._multiply(_matrix(inputs[0], self.splits[0]), _matrix(inputs[1], self.splits[1]), result)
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
            upstream = _matrix(grad_output, a)
        if dx:
            self._multiply(upstream, _matrix(y, b).transposed(), dx)
        if dy:
            self._multiply(_matrix(x, a).transposed(), upstream, dy)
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


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise checks.bad_type("mul_grad", name, f"is {type(value).__name__} {value!r:.40}", "a pair, for dx and dy")
    return value[0], value[1]


def _upstream(call: _Mul, grad_output: Any) -> Array:
    """`grad_output` in the shape and type of the product."""
    given = checks.grad_output(call.name, grad_output, call.shape)
    frameworks.refuse_tracked(call.name, ("grad_output",), (given,))
    if not isinstance(given, Array) or (given.place is HOST and not given.shape):
        call.scale = float(given.view()) if isinstance(given, Array) else given
        return device.ones(call.place, call.dtype).broadcast_to(call.shape)
    given = frameworks.autocast(given, "lower")
    if given.dtype != call.dtype:
        raise checks.bad_type(call.name, "grad_output", f"holds {given.dtype}", f"{call.dtype}, as x does")
    return given if given.shape == call.shape else given.broadcast_to(call.shape)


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
    wanted = [checks.flag(call.name, "needs", need) for need in _pair("needs", needs)]
    outs = (None, None) if out is None else _pair("out", out)
    both = all(wanted) and all(one is not None for one in outs)
    if both and frameworks.wrap(call.name, "out", outs[0]).overlaps(frameworks.wrap(call.name, "out", outs[1])):
        raise checks.bad_value(call.name, "out", "holds two arrays that overlap", "separate arrays")
    dx, dy = call.backward(_upstream(call, grad_output), lambda: inputs, wanted, outs)
    return dx, dy
