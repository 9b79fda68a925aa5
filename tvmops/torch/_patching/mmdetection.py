"""mmdetection's losses. Their classes get our ``forward``, which reaches the registry and built models alike."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tvmops.torch import mmdet
from tvmops.torch._patching import losses
from tvmops.torch._patching.replacements import Lease, Replacement, Unsupported, expect_parameters

_LOSSES = "mmdet.models.losses"


def is_detector(module: torch.nn.Module) -> bool:
    """Whether it is one of mmdetection's, or a part of one."""
    return any(kind.__module__.startswith("mmdet.") for kind in type(module).__mro__)


def _cross_entropy(loss: Any, *arguments: Any, **options: Any) -> Any:
    usual = "binary_cross_entropy" if loss.use_sigmoid else "mask_cross_entropy" if loss.use_mask else "cross_entropy"
    criterion = loss.cls_criterion
    if getattr(criterion, "__name__", "") != usual or not criterion.__module__.startswith(_LOSSES):
        raise Unsupported(f"{type(loss).__name__} has a cls_criterion of its own")
    return mmdet.CrossEntropyLoss.forward(loss, *arguments, **options)


def _install(name: str, own: Replacement) -> None:
    try:
        original, ours = getattr(importlib.import_module(_LOSSES), name, None), getattr(mmdet, name)
    except (ImportError, AssertionError) as error:
        raise Unsupported(f"{_LOSSES} cannot be imported ({error})") from None
    expect_parameters(original, name, " ".join(inspect.signature(ours).parameters))
    assert original
    expect_parameters(original.forward, f"{name}.forward", " ".join(inspect.signature(ours.forward).parameters))
    forward = _cross_entropy if ours is mmdet.CrossEntropyLoss else ours.forward
    own.set(original, "forward", losses.in_place_of(original.forward, forward, own))


def _refuse(_: Replacement) -> None:
    raise Unsupported("tvmops has no replacement for it")


def _others(models: Sequence[torch.nn.Module]) -> Iterator[type]:
    """The classes of the models' losses that are not replaced. One that only holds other losses does not count."""
    leaves = (module for model in models for module in model.modules() if not list(module.children()))
    for kind in dict.fromkeys(map(type, leaves)):
        owner = next(one for one in kind.__mro__ if "forward" in vars(one))
        is_loss = any(one.__module__.startswith(_LOSSES) for one in kind.__mro__)
        is_replaced = owner.__name__ in mmdet.__all__ and owner.__module__.startswith((_LOSSES, "tvmops."))
        if is_loss and not is_replaced:
            yield kind


def patch(models: Sequence[torch.nn.Module]) -> Iterator[Lease]:
    """Replace them, and report the other losses of `models`."""
    for name in mmdet.__all__:
        yield Lease((__name__, name), f"mmdetection's {name}", functools.partial(_install, name), is_minor=True)
    for kind in _others(models):
        yield Lease((__name__, kind), f"mmdetection's {kind.__name__}", _refuse)
