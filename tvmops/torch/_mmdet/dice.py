"""mmdetection's ``DiceLoss``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tvmops.arrays import validate
from tvmops.errors import also
from tvmops.ops.mmdet_dice_loss import mmdet_dice_loss
from tvmops.torch import _errors
from tvmops.torch._arguments import number
from tvmops.torch._errors import with_original_errors
from tvmops.torch._mmdet.reducing import (
    Loss,
    check_shape,
    reduced,
)
from tvmops.torch._types import promoted


class DiceLoss(Loss):
    """The Dice loss of each mask, with squares below the line unless it is `naive_dice`. The mean is over masks.

    Without `activate`, it takes probabilities.
    """

    def __init__(
        self,
        use_sigmoid: bool = True,
        activate: bool = True,
        reduction: str = "mean",
        naive_dice: bool = False,
        loss_weight: float = 1.0,
        eps: float = 1e-3,
    ) -> None:
        super().__init__()
        self.use_sigmoid, self.activate, self.naive_dice, self.eps = use_sigmoid, activate, naive_dice, eps
        self.reduction, self.loss_weight = reduction, loss_weight

    @with_original_errors(_errors.of_mmdet)
    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        reduction_override: str | None = None,
        avg_factor: Any = None,
    ) -> Tensor:
        """The first axis counts the masks, and `weight` has a value for each."""
        if self.activate and not self.use_sigmoid:
            refusal = validate.bad_value("DiceLoss", "use_sigmoid", "is False", "True, or activate=False")
            raise also(refusal, NotImplementedError)
        for name, masks in (("pred", pred), ("target", target)):
            if masks.dim() < 2:
                raise validate.out_of_range("DiceLoss", name, f"has shape {tuple(masks.shape)}", "two or more axes")
        if weight is not None:
            check_shape(self, "weight", weight, pred.shape[:1])
        options = {"eps": number(self.eps), "naive": int(bool(self.naive_dice)), "activate": bool(self.activate)}
        arrays, dtype = (pred.flatten(1), target.flatten(1)), promoted(pred.dtype, torch.float32)
        check_shape(self, "the flattened target", arrays[1], arrays[0].shape)
        reducing = (dtype, weight, avg_factor, reduction_override, pred.shape[0])
        return reduced(self, mmdet_dice_loss, arrays, *reducing, **options)
