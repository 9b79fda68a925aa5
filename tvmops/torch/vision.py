"""In place of ``torchvision.ops``."""

from __future__ import annotations

import torch
from torch import Tensor

import tvmops
from tvmops.torch import _errors
from tvmops.torch._arguments import check_binary, number
from tvmops.torch._errors import with_original_errors
from tvmops.torch._strides import dense_loss
from tvmops.torch._types import as_type, loss_type, promoted, widened

__all__ = ["complete_box_iou_loss", "distance_box_iou_loss", "generalized_box_iou_loss", "sigmoid_focal_loss"]


@with_original_errors(_errors.of_vision)
def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2, reduction: str = "none"
) -> Tensor:
    """The focal loss for `targets` of the shape of `inputs`. ``alpha=-1`` weighs both classes by 1."""
    if not (dtype := targets.dtype).is_floating_point:
        check_binary("sigmoid_focal_loss", "targets", targets)
    dtype, alpha = loss_type(inputs, promoted(inputs.dtype, dtype)), number(alpha)
    loss = dense_loss(
        tvmops.sigmoid_focal_loss,
        widened(inputs, dtype, reduction),
        targets,
        gamma=number(gamma),
        alpha=None if not isinstance(alpha, Tensor) and alpha == -1 else alpha,
        ignore_index=None,
        label_kind="dense",
        reduction=reduction,
    )
    return as_type(loss, dtype)


def _box_loss(kind: str, boxes: Tensor, targets: Tensor, reduction: str, eps: float) -> Tensor:
    dtype = torch.float64 if torch.float64 in (boxes.dtype, targets.dtype) else torch.float32
    boxes = widened(boxes, dtype, reduction) if boxes.is_floating_point() else boxes.to(dtype)
    loss: Tensor = tvmops.box_iou_loss(boxes, targets, kind=kind, eps=number(eps), reduction=reduction)
    return loss


@with_original_errors(_errors.of_vision_boxes)
def generalized_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """1 minus the generalised IoU of each pair of boxes. It is float32 unless one of them is float64."""
    return _box_loss("giou", boxes1, boxes2, reduction, eps)


@with_original_errors(_errors.of_vision_boxes)
def distance_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """1 minus the distance IoU of each pair of boxes. It is float32 unless one of them is float64."""
    return _box_loss("diou", boxes1, boxes2, reduction, eps)


@with_original_errors(_errors.of_vision_boxes)
def complete_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """1 minus the complete IoU of each pair of boxes. It is float32 unless one of them is float64."""
    return _box_loss("ciou", boxes1, boxes2, reduction, eps)
