"""The losses of torchvision's detectors."""

from __future__ import annotations

import functools
import importlib
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch

from tvmops.torch import functional, vision
from tvmops.torch._patching import losses
from tvmops.torch._patching.replacements import Lease, Replacement, Unsupported, expect_parameters

_DETECTORS = "torchvision.models.detection"
#: PyTorch's own losses that the detectors call.
_FUNCTIONAL = ("l1_loss", "smooth_l1_loss", "cross_entropy", "binary_cross_entropy_with_logits")


def is_detector(module: torch.nn.Module) -> bool:
    """Whether it is one of torchvision's, or a part of one."""
    return any(kind.__module__.startswith(_DETECTORS) for kind in type(module).__mro__)


def _imported(name: str) -> types.ModuleType:
    try:
        return importlib.import_module(name)
    except (ImportError, RuntimeError) as error:
        raise Unsupported(f"{name} cannot be imported ({error})") from None


def _install_own(name: str, own: Replacement) -> None:
    _imported(_DETECTORS)
    original, ours = getattr(_imported("torchvision.ops"), name, None), getattr(vision, name)
    expect_parameters(original, name, " ".join(inspect.signature(ours).parameters))
    assert original
    losses.rebind(own, "torchvision", original, ours)


def _view(module: types.ModuleType, **changed: Any) -> types.ModuleType:
    """A module that differs from `module` in these attributes alone."""
    view = types.ModuleType(module.__name__)
    vars(view).update(changed, __getattr__=functools.partial(getattr, module))
    return view


def _install_functional(own: Replacement) -> None:
    """PyTorch's modules stay as they are for the rest of the program. The detectors get views of them."""
    _imported(_DETECTORS)
    stock = torch.nn.functional
    ours = {name: losses.in_place_of(getattr(stock, name), getattr(functional, name), own) for name in _FUNCTIONAL}
    seen = _view(stock, **ours)
    nn = _view(torch.nn, functional=seen)
    views = {"F": (stock, seen), "nn": (torch.nn, nn), "torch": (torch, _view(torch, nn=nn))}
    for module, names in {"_utils": "F", "roi_heads": "F", "rpn": "F", "fcos": "nn", "ssd": "F torch"}.items():
        holder = _imported(f"{_DETECTORS}.{module}")
        for name in names.split():
            if vars(holder).get(name) is not views[name][0]:
                raise Unsupported(f"{holder.__name__} has no {name} in this version")
            own.set(holder, name, views[name][1])


def patch() -> Iterator[Lease]:
    """Replace them."""
    for name in vision.__all__:
        yield Lease((__name__, name), f"torchvision's {name}", functools.partial(_install_own, name), is_minor=True)
    yield Lease(
        __name__, "the L1 losses and cross-entropies of torchvision's detectors", _install_functional, is_minor=True
    )
