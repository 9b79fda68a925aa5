"""The focal, Dice and box losses that transformers' DETR family shares."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import tvmops
from tvmops.ops.mmdet_box_loss import mmdet_box_loss
from tvmops.torch._arguments import number
from tvmops.torch._patching import losses
from tvmops.torch._patching.replacements import Lease, Replacement, Unsupported, expect_parameters
from tvmops.torch._types import as_type, loss_type, promoted, widened

_PACKAGE = "transformers.loss"
_FOCAL, _DICE = "inputs targets num_boxes alpha gamma", "inputs targets num_boxes"
_BOXES = "self outputs targets indices num_boxes"


def is_detector(module: torch.nn.Module) -> bool:
    """Whether it is a model of transformers that finds objects."""
    names = (kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("transformers."))
    return any(name.endswith(("ForObjectDetection", "ForSegmentation", "ForInstanceSegmentation")) for name in names)


def _mean(operator: Callable[..., Tensor], x: Tensor, y: Tensor, count: Any, rows: int = 1, **options: Any) -> Tensor:
    """The sum of a loss, over `rows` times `count`, which may be a tensor."""
    dtype, is_tensor = loss_type(x, promoted(x.dtype, y.dtype)), isinstance(count, Tensor)
    normalizer = rows if is_tensor else rows * count
    loss = as_type(operator(widened(x, dtype, "sum"), y, reduction="sum", normalizer=normalizer, **options), dtype)
    return loss / count if is_tensor else loss


def _focal(is_mean: bool, inputs: Tensor, targets: Tensor, num_boxes: Any, alpha: Any = 0.25, gamma: Any = 2) -> Tensor:
    options = {"alpha": number(alpha) if alpha >= 0 else None, "gamma": number(gamma), "ignore_index": None}
    rows = inputs.shape[1] if is_mean else 1
    return _mean(tvmops.sigmoid_focal_loss, inputs, targets, num_boxes, rows, label_kind="dense", **options)


def _dice(inputs: Tensor, targets: Tensor, num_boxes: Any) -> Tensor:
    return _mean(tvmops.dice_loss, inputs.flatten(1), targets, num_boxes)


def _corners(boxes: Tensor) -> Tensor:
    """From the centre and the size."""
    centre, size = boxes.to(promoted(boxes.dtype, torch.float32)).split(2, -1)
    return torch.cat([centre.sub(size, alpha=0.5), centre.add(size, alpha=0.5)], -1)


def _boxes(
    self: Any, outputs: Any, targets: Sequence[Any], indices: Sequence[Any], num_boxes: Any
) -> dict[str, Tensor]:
    """The original takes the GIoU of every pair of boxes, and then the diagonal."""
    if "pred_boxes" not in outputs:
        raise Unsupported("the outputs have no boxes")
    boxes = outputs["pred_boxes"][self._get_source_permutation_idx(indices)]
    matched = torch.cat([target["boxes"][chosen] for target, (_, chosen) in zip(targets, indices, strict=False)])
    return {
        "loss_bbox": _mean(tvmops.smooth_l1_loss, boxes, matched, num_boxes, beta=0.0),
        "loss_giou": _mean(mmdet_box_loss, _corners(boxes), _corners(matched), num_boxes, kind="giou", eps=0.0),
    }


def _defined(name: str) -> list[tuple[Any, Any]]:
    """Each function of that name among the losses and their classes, after what defines it."""
    try:
        importlib.import_module(f"{_PACKAGE}.loss_utils")
    except ImportError as error:
        raise Unsupported(f"they cannot be imported ({error})") from None
    found = []
    for module in losses.modules_in(_PACKAGE):
        classes = [one for one in vars(module).values() if isinstance(one, type)]
        owners = (owner for owner in (module, *classes) if name in vars(owner))
        found += [(one, vars(one)[name]) for one in owners if vars(one)[name].__module__ == module.__name__]
    if not found:
        raise Unsupported(f"this version has no {name}")
    return found


def _require(name: str, sample: Callable[[], Any], *expected: Sequence[float]) -> int:
    """Which of the `expected` results a private function gives for a `sample`. Functions of one name differ here."""
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            found = torch.stack(sample())
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise Unsupported(f"{name} takes other arguments in this version ({error})") from None
    for at, values in enumerate(expected):
        if len(found) == len(values) and all(
            map(functools.partial(math.isclose, rel_tol=1e-6), found.tolist(), values)
        ):
            return at
    raise Unsupported(f"{name} gives other values in this version")


def _sample(function: Callable[..., Tensor]) -> list[Tensor]:
    return [function(torch.zeros(1, 2, dtype=torch.float64), torch.ones(1, 2, dtype=torch.float64), 4)]


def _install_focal(own: Replacement) -> None:
    for _, original in _defined("sigmoid_focal_loss"):
        expect_parameters(original, "sigmoid_focal_loss", _FOCAL)
        summed, averaged = [math.log(2) / 32], [math.log(2) / 64]
        is_mean = _require("sigmoid_focal_loss", functools.partial(_sample, original), summed, averaged) == 1
        losses.rebind(own, _PACKAGE, original, functools.partial(_focal, is_mean))


def _install_dice(own: Replacement) -> None:
    for _, original in _defined("dice_loss"):
        expect_parameters(original, "dice_loss", _DICE)
        _require("dice_loss", functools.partial(_sample, original), [1 / 16])
        losses.rebind(own, _PACKAGE, original, _dice)


def _sample_of_boxes(kind: type, function: Callable[..., dict[str, Tensor]]) -> list[Tensor]:
    box, target = (torch.tensor([one], dtype=torch.float64) for one in ([1, 1, 2, 2], [2, 2, 2, 2]))
    first = torch.zeros(1, dtype=torch.int64)
    found = function(object.__new__(kind), {"pred_boxes": box[None]}, [{"boxes": target}], [(first, first)], 4)
    return [found.pop("loss_bbox"), found.pop("loss_giou"), *found.values()]


def _install_boxes(own: Replacement) -> None:
    for kind, original in _defined("loss_boxes"):
        name = f"{kind.__name__}.loss_boxes"
        expect_parameters(original, name, _BOXES)
        _require(name, functools.partial(_sample_of_boxes, kind, original), [2 / 4, (1 - 1 / 7 + 2 / 9) / 4])
        own.set(kind, "loss_boxes", losses.in_place_of(original, _boxes, own))


def patch() -> Iterator[Lease]:
    """Replace them."""
    installers = {"sigmoid_focal_loss": _install_focal, "dice_loss": _install_dice, "loss_boxes": _install_boxes}
    for name, install in installers.items():
        yield Lease((__name__, name), f"transformers' {name}", install, is_minor=True)
