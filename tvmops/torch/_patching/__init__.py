"""What `tvmops.torch.patch` replaces in models and in other libraries."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence

import torch

from tvmops.torch._patching import detr, heads, layers, mmdetection, replacements, torchvision, trainer, trl
from tvmops.torch._patching.replacements import Lease


def _each(models: Sequence[torch.nn.Module], keep_logits: bool, linear: bool) -> Iterator[Lease]:
    for model in dict.fromkeys(models):
        is_detector = any(own.is_detector(one) for one in model.modules() for own in (detr, torchvision, mmdetection))
        yield from heads.patch(model, keep_logits, is_expected=not (linear or is_detector))
        yield from layers.patch(model) if linear else ()
    for library, module in (
        ("transformers", trainer),
        ("trl", trl),
        ("transformers", detr),
        ("torchvision", torchvision),
    ):
        yield from module.patch() if library in sys.modules else ()
    yield from mmdetection.patch(models) if "mmdet" in sys.modules else ()


def leases(models: Sequence[torch.nn.Module], keep_logits: bool, linear: bool) -> list[Lease]:
    """Replace all that can be. If that fails, nothing stays replaced."""
    found = []
    with contextlib.ExitStack() as undone:
        for lease in _each(models, keep_logits, linear):
            found.append(lease)
            undone.callback(lease.release)
        if not found:
            replacements.warn(
                "was given no model, and the program has not imported transformers, TRL, torchvision or mmdet"
            )
        undone.pop_all()
    return found
