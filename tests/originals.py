"""What mmcv 2.2, mmdetection 3.3, torchvision and transformers compute, stated in plain PyTorch."""

import torch
import torch.nn.functional as F


def _reduced(loss, reduction, count):
    return {"none": loss, "sum": loss.sum(), "mean": loss.sum() / count}[reduction]


def _hot(labels, classes):
    return labels[:, None] == torch.arange(classes)


def _focal(x, z, gamma, alpha):
    error = z * torch.sigmoid(-x) + (1 - z) * torch.sigmoid(x)
    balance = 1 if alpha == -1 else alpha * z + (1 - alpha) * (1 - z)
    return balance * error**gamma * F.binary_cross_entropy_with_logits(x, z, reduction="none")


def vision_focal(inputs, targets, alpha=0.25, gamma=2, reduction="none"):
    return _reduced(_focal(inputs, targets, gamma, alpha), reduction, inputs.numel())


def mmcv_sigmoid_focal(input, target, gamma=2.0, alpha=0.25, weight=None, reduction="mean"):
    loss = _focal(input, _hot(target, input.shape[1]).to(input.dtype), gamma, alpha)
    return _reduced(loss if weight is None else loss * weight[target, None], reduction, len(input))


def mmcv_softmax_focal(input, target, gamma=2.0, alpha=0.25, weight=None, reduction="mean"):
    surprise = -(input.log_softmax(1) * _hot(target, input.shape[1])).sum(1)
    miss = torch.where(target < 0, 1, -torch.expm1(-surprise))
    loss = alpha * miss**gamma * surprise
    return _reduced(loss if weight is None else loss * weight[target], reduction, len(input))


def _mmdet_reduced(loss, weight, reduction, avg_factor):
    loss = loss if weight is None else loss * weight
    return _reduced(loss, reduction, loss.numel() if avg_factor is None else avg_factor + 2.0**-23)


def mmdet_focal(gamma=2.0, alpha=0.25, reduction="mean", loss_weight=1.0):
    def loss(pred, target, weight=None, avg_factor=None, reduction_override=None):
        z = target if target.dim() == pred.dim() else _hot(target, pred.shape[1])
        if weight is not None and weight.shape != pred.shape:
            weight = weight.reshape(len(pred), -1)
        each = _focal(pred, z.to(pred.dtype), gamma, alpha)
        return loss_weight * _mmdet_reduced(each, weight, reduction_override or reduction, avg_factor)

    return loss


def mmdet_cross_entropy(
    use_sigmoid=False, reduction="mean", class_weight=None, ignore_index=None, loss_weight=1.0, avg_non_ignore=False
):
    def loss(pred, label, weight=None, avg_factor=None, reduction_override=None):
        ignored = -100 if ignore_index is None else ignore_index
        per_class, kept = None if class_weight is None else pred.new_tensor(class_weight), label != ignored
        weight = None if weight is None else weight.float()
        if use_sigmoid:
            kept = kept & (label >= 0)
            if label.dim() < pred.dim():
                label, kept = _hot(label, pred.shape[1]), kept[:, None].expand_as(pred)
                weight = None if weight is None else weight[:, None]
            each = F.binary_cross_entropy_with_logits(pred, label.float(), reduction="none", pos_weight=per_class)
            each = each * kept
        else:
            each = F.cross_entropy(pred, label, per_class, ignore_index=ignored, reduction="none")
        if avg_non_ignore and avg_factor is None:
            avg_factor = int(kept.sum())
        return loss_weight * _mmdet_reduced(each, weight, reduction_override or reduction, avg_factor)

    return loss


def causal_lm(logits, labels, vocab_size, num_items_in_batch=None, ignore_index=-100, shift_labels=None, **_):
    logits = logits.float()
    if shift_labels is None:
        logits, shift_labels = logits[..., :-1, :], labels[..., 1:]
    total = F.cross_entropy(
        logits.reshape(-1, vocab_size), shift_labels.flatten(), ignore_index=ignore_index, reduction="sum"
    )
    return total / ((shift_labels != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch)
