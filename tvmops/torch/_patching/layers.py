"""The class that ``nn.Linear`` layers get: it can use our product, and as a head it can put off its logits."""

from __future__ import annotations

import copy
import copyreg
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tvmops.errors import Error
from tvmops.torch import functional
from tvmops.torch._patching.replacements import ACTIVE, Lease, Replacement, Unsupported, note
from tvmops.torch._types import HALVES

#: While a model's forward pass runs on this thread, ``run`` is its `tvmops.torch._patching.deferred.Run`.
current = threading.local()
_HEAD, _PRODUCT = "_tvmops_head", "_tvmops_product"


def is_plain(tensor: Any) -> bool:
    """Whether kernels can read it, or it is None."""
    return tensor is None or type(tensor) in (Tensor, nn.Parameter)


def product_type(x: Tensor) -> torch.dtype:
    """The type in which ``F.linear`` takes `x`."""
    is_cast = x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


class _Patched:
    _tvmops_product, _tvmops_expects_halves = "", False
    weight: Tensor
    bias: Tensor | None

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """A head that puts off its logits skips its hooks. They run later, around whatever is computed."""
        run = getattr(current, "run", None)
        if run is not None and run.head is self and len(arguments) == 1 and not options:
            return run.defer(arguments[0])
        return super().__call__(*arguments, **options)  # type: ignore[misc]

    def forward(self, input: Tensor, job: Callable[..., Tensor] | None = None) -> Tensor:
        """With a `job`, that takes the input, the weight and the bias, while FSDP has them gathered."""
        return self.product(input) if job is None else job(input, self.weight, self.bias)

    def product(self, x: Tensor) -> Tensor:
        if (token := self._tvmops_product) in ACTIVE:
            if not (is_plain(x) and is_plain(self.weight) and is_plain(self.bias)):
                note(token, "a layer is given tensors of a special class")
            elif x.is_cpu and product_type(x) in HALVES:
                try:
                    result = functional.linear(x, self.weight, self.bias)
                    note(token)
                    return result
                except Error as error:
                    note(token, f"tvmops refuses a call ({error})")
            elif not (x.is_cpu and self._tvmops_expects_halves):
                note(token, "a layer does not multiply half types on a CPU")
        return nn.functional.linear(x, self.weight, self.bias)

    def __reduce_ex__(self, _: Any) -> Any:
        """A pickle holds a plain layer."""
        return copyreg._reconstructor, (nn.Linear, object, None), self.__getstate__()  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        other = memo[id(self)] = object.__new__(type(self))
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[attr-defined]
        return other


@functools.cache
def _patched(kind: type) -> type:
    return type(kind.__name__, (_Patched, kind), {})


def is_linear(module: Any) -> bool:
    """Whether it is an ``nn.Linear`` that nothing but FSDP2 has changed."""
    others = (kind for kind in type(module).__mro__ if kind not in (_Patched, *nn.Linear.__mro__))
    is_usual = all(kind.__name__ in ("Linear", "FSDPLinear", "FSDPModule") for kind in others)
    is_own = type(module).forward is nn.Linear.forward or type(module).forward is _Patched.forward
    return isinstance(module, nn.Linear) and is_usual and is_own and "forward" not in vars(module)


def is_adopted(module: Any) -> bool:
    """Whether a layer has our class."""
    return isinstance(module, _Patched)


def _give_back(held: weakref.ref[nn.Module], token: str, names: list[str]) -> None:
    if (layer := held()) is not None and vars(layer).get(names[0]) == token:
        for name in names:
            del vars(layer)[name]
        # Under a class that FSDP2 has made of ours since, it stays, and does nothing.
        if type(layer).__bases__[0] is _Patched and not {_HEAD, _PRODUCT} & set(vars(layer)):
            layer.__class__ = type(layer).__bases__[1]


def adopt(own: Replacement, layer: nn.Module, role: str = _HEAD, **further: Any) -> None:
    """Give a layer our class, for as long as `own` lasts."""
    vars(layer).update({role: own.token, **further})
    own.undo.callback(_give_back, weakref.ref(layer), own.token, [role, *further])
    if not is_adopted(layer):
        layer.__class__ = _patched(type(layer))  # type: ignore[arg-type]


def patch(model: nn.Module) -> Iterator[Lease]:
    """Send the model's linear layers to our product. One that another patch has sent there stays with that."""
    found = [layer for layer in model.modules() if is_linear(layer)]

    def install(own: Replacement) -> None:
        if not found:
            raise Unsupported("it has no plain nn.Linear")

    lease = Lease((weakref.ref(model), _PRODUCT), f"the linear layers of {type(model).__name__}", install)
    yield lease
    # Beside layers in a half type, those in float32 are no surprise: adapters are.
    has_halves = any(layer.weight.dtype in HALVES for layer in found)
    for layer in found:
        if vars(layer).get(_PRODUCT) not in ACTIVE:
            adopt(lease.replacement, layer, _PRODUCT, _tvmops_expects_halves=has_halves)
