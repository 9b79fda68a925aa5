"""Logits that are put off, so that a cross-entropy of them can be fused with the head, whatever the model.

The head gives a `Pending`, which notes scales, a cap by tanh, casts, slices and reshapes. At anything else, all that
was put off is computed in its order, and the model goes on as it would have. None of these classes is a tensor's, so
Dynamo traces through them.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import tvmops
from tvmops import nested
from tvmops.errors import BadValueError, Error, also
from tvmops.torch._patching import layers
from tvmops.torch._patching.replacements import note
from tvmops.torch._types import as_type, loss_type

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor"
_SPECIAL = [
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i") if side + name != "imatmul"),
    *(
        f"__{name}__"
        for name in ["neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem", "iter", "bool"]
    ),
    *("__float__", "__int__", "__array__", "__dlpack__"),
]


class _Logits:
    """What can be said of logits that have no values."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def is_floating_point(self) -> bool:
        return True

    def __len__(self) -> int:
        return int(self.shape[0])


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise BadValueError(
        "the logits were not computed, as tvmops.torch.patch fuses the head with the loss while the model trains; "
        "patch it with keep_logits=True to read them"
    )


class Withheld(_Logits):
    """Stands in the outputs for logits that were never computed."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device

    def float(self) -> Withheld:
        return Withheld(self.shape, torch.float32, self.device)

    def to(self, *_: Any, **__: Any) -> Withheld:
        return self

    def __repr__(self) -> str:
        return f"<logits of shape {tuple(self.shape)} without values: patch with keep_logits=True to have them>"

    def __getattr__(self, name: str) -> Any:
        try:
            _refuse()
        except Error as error:
            raise also(error, AttributeError) from None

    __torch_function__ = classmethod(_refuse)


class Run:
    """One forward pass of a model, whose replacement has this `token`."""

    def __init__(self, token: str, head: nn.Module, keeps_logits: bool) -> None:
        self.token, self.head, self.keeps_logits = token, head, keeps_logits
        self.has_deferred = self.has_run = self.has_fallen_back = False

    def defer(self, x: Any) -> Any:
        """What the head gives."""
        self.has_deferred = True
        if not (isinstance(x, Tensor) and layers.is_plain(x) and x.dim() and (x.is_cpu or x.is_cuda)):
            self.fall_back("its input is no plain tensor on a CPU or an NVIDIA GPU")
            return nn.Module.__call__(self.head, x)
        return Pending(_Projection(self, x), x, self.head.out_features, layers.product_type(x))

    def fall_back(self, reason: str) -> None:
        if not self.has_fallen_back:
            self.has_fallen_back = True
            note(self.token, reason)

    def settled(self, outputs: Any) -> Any:
        """The model's outputs, with nothing in them that is still put off."""
        if isinstance(outputs, Pending):
            if self.has_run and outputs.tensor is None and not self.has_fallen_back:
                return Withheld(outputs.shape, outputs.dtype, outputs.device)
            return outputs.computed("the model gives its logits to no cross-entropy")
        if isinstance(outputs, dict):
            for name, value in list(outputs.items()):
                if isinstance(value, Pending | tuple | list | dict):
                    outputs[name] = self.settled(value)
        return type(outputs)(map(self.settled, outputs)) if type(outputs) in (tuple, list) else outputs


class _Projection:
    """One call of the head, with the modes that it was made in."""

    def __init__(self, run: Run, x: Tensor) -> None:
        self.run, self.x, self.dtype, self.has_grad = run, x, layers.product_type(x), torch.is_grad_enabled()
        self._is_cast = torch.is_autocast_enabled(x.device.type)
        #: All that is put off, in its order.
        self.pending: list[Pending] = []

    def in_head(self, x: Tensor, job: Callable[..., Tensor] | None) -> Tensor:
        """Run a job in the head's place, with its hooks."""
        dtype = self.dtype if self._is_cast and self.dtype != torch.float64 else None
        with torch.set_grad_enabled(self.has_grad), torch.autocast(x.device.type, dtype, self._is_cast):
            return nn.Module.__call__(self.run.head, x, job=job)

    def compute(self, logits: Tensor | None = None) -> None:
        first, *others = self.pending
        self.pending, first.tensor = [], self.in_head(self.x, None) if logits is None else logits
        with torch.set_grad_enabled(self.has_grad):
            for one in others:
                earlier, function, arguments = one.step
                one.tensor, one.step = function(earlier.tensor, *arguments), ()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def _real(value: Any, use: str) -> Any:
    if isinstance(value, tuple | list | dict) and any(isinstance(one, Pending) for one in nested.listed(value)):
        return nested.each(lambda one: _real(one, use), value)
    return value.computed(f"the model uses its logits in {use}") if isinstance(value, Pending) else value


class Pending(_Logits):
    """``cap · tanh(scale · (x @ w.T + bias))`` for the first `classes`, or without a `cap` only the argument."""

    def __init__(
        self,
        projection: _Projection,
        x: Tensor,
        classes: int,
        dtype: torch.dtype,
        scale: Any = 1.0,
        cap: Any = None,
        step: tuple[Any, ...] = (),
    ) -> None:
        self._projection, self._x, self._classes, self._scale, self._cap = projection, x, classes, scale, cap
        self.shape, self.dtype, self.device = torch.Size([*x.shape[:-1], classes]), dtype, x.device
        #: The `Pending` that it comes from, by what function and with what further arguments.
        self.step = step
        #: Its values, once they are computed.
        self.tensor: Tensor | None = None
        projection.pending.append(self)

    def computed(self, reason: str = "") -> Tensor:
        """Its values. Without a `reason`, the user has asked for them."""
        if self.tensor is None:
            if reason:
                self._projection.run.fall_back(reason)
            self._projection.compute()
        return self.tensor

    def _is_open(self) -> bool:
        return self.tensor is None and torch.is_grad_enabled() == self._projection.has_grad

    def _then(self, function: Callable[..., Tensor], *arguments: Any, **changes: Any) -> Pending:
        own = {"x": self._x, "classes": self._classes, "dtype": self.dtype, "scale": self._scale, "cap": self._cap}
        return Pending(self._projection, **{**own, **changes}, step=(self, function, arguments))

    def _plain(self, name: str, *arguments: Any, **options: Any) -> Any:
        use = name.strip("_")
        return getattr(_real(self, use), name)(*_real(arguments, use), **_real(options, use))

    def _times(self, factor: Any, function: Callable[..., Tensor], argument: Any) -> Pending:
        if self._cap is None:
            return self._then(function, argument, scale=self._scale * factor)
        return self._then(function, argument, cap=self._cap * factor)

    def __mul__(self, other: Any) -> Any:
        if self._is_open() and _is_number(other):
            return self._times(other, operator.mul, other)
        return self._plain("__mul__", other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        if self._is_open() and _is_number(other):
            return self._times(1 / other, operator.truediv, other)
        return self._plain("__truediv__", other)

    def tanh(self) -> Any:
        return self._then(torch.tanh, cap=1.0) if self._is_open() and self._cap is None else self._plain("tanh")

    def float(self) -> Any:
        return self.to(torch.float32)

    def contiguous(self) -> Any:
        return self._then(Tensor.contiguous) if self._is_open() else self._plain("contiguous")

    def to(self, *arguments: Any, **options: Any) -> Any:
        given = [*arguments, *options.values()]
        types = [one for one in given if isinstance(one, torch.dtype)]
        is_here = all(isinstance(one, torch.device) and one == self.device for one in given if one not in types)
        if self._is_open() and is_here and all(one in (self.dtype, torch.float32) for one in types):
            return self._then(Tensor.to, types[0], dtype=types[0]) if types else self
        return self._plain("to", *arguments, **options)

    def _reshaped(self, name: str, shape: Any) -> Any:
        shape = tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        if self._is_open() and shape and not isinstance(shape[-1], torch.dtype):
            *rows, last = shape
            if last == self._classes or (last == -1 and math.prod(rows) == math.prod(self.shape[:-1])):
                return self._then(getattr(Tensor, name), shape, x=self._x.reshape(*rows, self._x.shape[-1]))
        return self._plain(name, *shape)

    def view(self, *shape: Any) -> Any:
        return self._reshaped("view", shape)

    def reshape(self, *shape: Any) -> Any:
        return self._reshaped("reshape", shape)

    def __getitem__(self, index: Any) -> Any:
        parts = list(index) if isinstance(index, tuple) else [index]
        if self._is_open() and all(one is ... or isinstance(one, slice) for one in parts):
            at = parts.index(...) if ... in parts else len(parts)
            given: list[Any] = [one for one in parts if one is not ...]
            *rows, columns = given[:at] + [slice(None)] * (self.ndim - len(given)) + given[at:]
            if len(given) <= self.ndim and not (columns.start or columns.step):
                classes = len(range(self._classes)[: columns.stop])
                return self._then(operator.getitem, index, x=self._x[tuple(rows)], classes=classes)
        if self._is_open() and isinstance(index, Tensor) and index.dtype == torch.bool and index.dim() < self.ndim:
            return self._then(operator.getitem, index, x=self._x[index])
        return self._plain("__getitem__", index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(_real(self, name), name)

    def _fused(self, labels: Tensor, options: dict[str, Any]) -> Tensor | None:
        """The cross-entropy, or None with the logits computed instead."""
        projection, refusals = self._projection, []
        scale = self._scale * (1 if self._cap is None else self._cap)

        def job(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
            try:
                if layers.is_plain(w) and layers.is_plain(bias):
                    if self._classes < len(w):
                        w, bias = w[: self._classes], None if bias is None else bias[: self._classes]
                    return tvmops.linear_cross_entropy(
                        x, w, labels, bias=bias, logit_scale=scale, softcap=self._cap, **options
                    )
                refusals.append(f"its weight is a {type(w).__name__}")
            except Error as error:
                refusals.append(f"tvmops refuses the call ({error})")
            return projection.run.head.product(projection.x)

        result = projection.in_head(self._x, job)
        if refusals:
            projection.run.fall_back(refusals[0])
            projection.compute(result)
        return None if refusals else as_type(result, loss_type(self._x, self.dtype))

    def cross_entropy(self, labels: Any, **options: Any) -> Tensor | None:
        """With these options of `tvmops.linear_cross_entropy`. None if the original must run."""
        run = self._projection.run
        is_usual = isinstance(labels, Tensor) and not labels.is_floating_point() and self.ndim == labels.dim() + 1 == 2
        if not (is_usual and self._is_open()):
            return None
        if run.keeps_logits:
            loss = as_type(
                tvmops.softmax_cross_entropy(self.computed(), labels, **options), loss_type(self._x, self.dtype)
            )
        elif (loss := self._fused(labels, options)) is None:
            return None
        run.has_run = True
        note(run.token)
        return loss

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function is torch.tanh and len(arguments) == 1 and not options:
            return arguments[0].tanh()
        if function is F.cross_entropy and len(arguments) == 2 and isinstance(arguments[0], Pending):
            own = {name: value for name, value in options.items() if name not in ("size_average", "reduce")}
            if options.get("size_average") is None and options.get("reduce") is None:
                loss = arguments[0].cross_entropy(arguments[1], **{"reduction": "mean", **own})
                if loss is not None:
                    return loss
        use = getattr(function, "__name__", "a function")
        return function(*_real(arguments, use), **_real(options, use))


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, *arguments, **options: self._plain(name, *arguments, **options)


for _name in _SPECIAL:
    setattr(Withheld, _name, _refuse)
    if _name not in vars(Pending):
        setattr(Pending, _name, _forwarding(_name))
