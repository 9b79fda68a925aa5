"""A linear layer: the operator behind ``tvmops.torch.functional.linear``. The package does not export it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvmops import dtypes
from tvmops.arrays import adapters, matrix, operands, validate
from tvmops.arrays.array import Array, Inputs
from tvmops.arrays.output import Output, needs_and_outs
from tvmops.formats.spec import Entry, Kind, params, sizes, usual
from tvmops.lang.graph import Graph, Matmul, Reduce, Step, total
from tvmops.ops.declaration import Floats, declare
from tvmops.ops.families import products
from tvmops.tracing.call import Call, Saved


def _biased(graph: Graph) -> list[Step]:
    """``left · right + bias``, rounded once."""
    product = products.product(graph)
    return [Matmul("result", graph.result(product + graph.array("bias", product.axes[1:])))]


def _bias_gradient(graph: Graph) -> list[Step]:
    """`scale` times the sums over the middle axis."""
    axes = graph.axes("outer length inner")
    sums = total(graph.array("values", axes), axes[1:2]) * graph.number("scale")
    return [Reduce(axes, {"result": graph.result(sums)})]


_BIASED = Entry("linear", "forward", (*products.SHAPE, *params(Kind.ARRAY, "left right bias result")), _biased)
_BIAS_GRADIENT = Entry(
    "linear",
    "bias_gradient",
    (*sizes("outer length inner"), *params(Kind.NUMBER, "scale"), *params(Kind.ARRAY, "values result")),
    _bias_gradient,
    usages=usual(),
)


class _Linear(Call):
    inputs = ("x", "w", "bias")
    differentiable = 3
    #: An upstream gradient that is one number.
    scale = 1.0

    def prepare(self, x: Floats, w: Floats, bias: Floats | None = None) -> Inputs:
        """``x @ w.T + bias``, for x of shape ``[..., features]`` and w of shape ``[outputs, features]``.

        >>> tvmops.ops.linear.linear([1.0, 2.0], [[3.0, 4.0]], [0.5])
        array([11.5])
        """
        name, x = self.name, adapters.autocast(x, "lower")
        self.locate("x", x)
        w = matrix.other_factor(name, "w", w, x)
        if not x.shape:
            raise validate.bad_value(name, "x", "has no axes", "a last axis of features")
        if len(w.shape) != 2 or w.shape[1] != x.shape[-1]:
            expected = f"(outputs, {x.shape[-1]}), as x has shape {x.shape}"
            raise validate.bad_value(name, "w", f"has shape {w.shape}", expected)
        bias = None if bias is None else matrix.other_factor(name, "bias", bias, x)
        if bias is not None and bias.shape != w.shape[:1]:
            raise validate.bad_value(name, "bias", f"has shape {bias.shape}", f"{w.shape[:1]}, one for each output")
        self.dtype, self.shape = x.dtype, (*x.shape[:-1], w.shape[0])
        return [x, w, bias]

    def forward(self, inputs: Inputs, out: Any = None, for_backward: bool = False) -> Any:
        x, w, bias = inputs = self.here(inputs)
        result = Output(self.name, x, self.shape, self.dtype, out, inputs)
        left, right = matrix.of(x, len(x.shape) - 1), matrix.of(w, 1).transposed()
        if bias is None:
            products.multiply(self.place, self.dtype, left, right, 1.0, result)
        else:
            kernel = self.place.kernel(_BIASED, self.dtype, dtypes.PRECISION[self.dtype])
            kernel(*products.shape_of(left, right), left.address, right.address, bias.contiguous(), result.address)
        return result.deliver()

    def backward(
        self, grad_output: Array, saved: Saved, needs: Sequence[bool], outs: Sequence[Any] = (None, None, None)
    ) -> tuple[Any, ...]:
        x, w, _ = inputs = self.here(saved())
        grad_output, split = self.take("grad_output", grad_output), len(x.shape) - 1
        dx, dw, dbias = gradients = [
            Output(self.name, x, of.shape, self.dtype, out, (*inputs, grad_output)) if needed and of else None
            for of, out, needed in zip(inputs, outs, needs, strict=True)
        ]
        if any(gradients):
            upstream = matrix.of(grad_output, split)
        if dx:
            products.multiply(self.place, self.dtype, upstream, matrix.of(w, 1), self.scale, dx)
        if dw:
            products.multiply(self.place, self.dtype, upstream.transposed(), matrix.of(x, split), self.scale, dw)
        if dbias:
            _, rows, outputs, is_column_major = upstream
            kernel = self.place.kernel(_BIAS_GRADIENT, self.dtype, dtypes.PRECISION[self.dtype])
            extents = (outputs, rows, 1) if is_column_major else (1, rows, outputs)
            kernel(*extents, self.scale, upstream.address, dbias.address)
        return tuple(gradient and gradient.deliver() for gradient in gradients)

    def gradient(
        self, inputs: Inputs, out: Any, grad_output: Any, *, needs: tuple[bool, bool, bool] = (True, True, True)
    ) -> Any:
        wanted, outs = needs_and_outs(self.name, needs, out, 3, "dx, dw and dbias")
        upstream, self.scale = operands.full_grad_output(self.name, grad_output, self.place, self.shape, self.dtype)
        return self.backward(upstream, lambda: inputs, wanted, outs)


linear, linear_grad = declare(
    "linear",
    _Linear,
    (_BIASED, _BIAS_GRADIENT, products.SCALED),
    grad="""The gradients ``(dx, dw, dbias)`` of `linear`. Those that `needs` or the arguments lack are None.

    >>> tvmops.ops.linear.linear_grad([1.0], [1.0, 2.0], [[3.0, 4.0]], [0.5])
    (array([3., 4.]), array([[1., 2.]]), array([1.]))
    """,
)
