"""In place of ``mmdet.models.losses``, with the weights and the reduction inside the kernel."""

from tvmops.torch._mmdet.cross_entropy import CrossEntropyLoss
from tvmops.torch._mmdet.dice import DiceLoss
from tvmops.torch._mmdet.focal import DistributionFocalLoss, FocalLoss, QualityFocalLoss, VarifocalLoss
from tvmops.torch._mmdet.regression import CIoULoss, DIoULoss, GIoULoss, IoULoss, L1Loss, MSELoss, SmoothL1Loss

__all__ = [
    "CIoULoss",
    "CrossEntropyLoss",
    "DIoULoss",
    "DiceLoss",
    "DistributionFocalLoss",
    "FocalLoss",
    "GIoULoss",
    "IoULoss",
    "L1Loss",
    "MSELoss",
    "QualityFocalLoss",
    "SmoothL1Loss",
    "VarifocalLoss",
]

# A pickle names this module, so that it still loads when the private ones change.
for _name in __all__:
    globals()[_name].__module__ = __name__
