"""A call of each kind of function, for autograd and tracers. Each takes logits x, a square w and class labels."""

import math

import tvmops
from own_operators import examples, huber, rms_norm
from tvmops.ops.linear import linear, linear_grad


def _teacher(x, w):
    """Arrays of the same kind and type that have no gradient."""
    return ((one > 0) * one.new_ones(()) if hasattr(one, "new_ones") else (one > 0).astype(one.dtype) for one in (x, w))


DIFFERENTIABLE = {
    "focal": lambda x, w, y: tvmops.sigmoid_focal_loss(x, y, gamma=1.5, weight=[1.0, 2, 3, 4, 5]),
    "focal over rows": lambda x, w, y: tvmops.sigmoid_focal_loss(x, y, reduction="sum", normalizer=x.shape[0]),
    "entropy": lambda x, w, y: tvmops.sigmoid_cross_entropy_with_logits(x, x > 0.5, pos_weight=2.0, reduction="mean"),
    "softmax": lambda x, w, y: tvmops.softmax_cross_entropy(x, y, label_smoothing=0.1, sample_weight=y),
    "softmax focal": lambda x, w, y: tvmops.softmax_focal_loss(x, y, ignore_index=1, reduction="mean"),
    "linear": lambda x, w, y: tvmops.linear_cross_entropy(x, w, y, bias=w[0], softcap=3.0, reduction="mean"),
    "linear by row": lambda x, w, y: tvmops.linear_cross_entropy(x, w, y),
    "token stats": lambda x, w, y: (lambda found: found["log_probs"] - found["entropy"] * (found["argmax"] > 1))(
        tvmops.linear_token_stats(x, w, y, temperature=0.7, outputs=("entropy", "argmax", "logsumexp", "log_probs"))
    ),
    "divergence": lambda x, w, y: tvmops.linear_divergence(x, w, *_teacher(x, w), beta=0.3, sample_weight=y),
    "divergence and entropy": lambda x, w, y: (lambda loss, entropy: loss * (entropy > 0))(
        *tvmops.linear_divergence(x, w, *_teacher(x, w), reduction="mean", return_entropy=True)
    ),
    "label_smooth": lambda x, w, y: tvmops.label_smooth(x),
    "2-norm": lambda x, w, y: tvmops.p_norm(x, axis=1, keepdims=True),
    "max-norm": lambda x, w, y: tvmops.p_norm(x, math.inf, axis=(0, 1), ties="split"),
    "normalize": lambda x, w, y: tvmops.normalize(x, axis=0),
    "mul": lambda x, w, y: tvmops.mul(x, w.T),
    "layer": lambda x, w, y: linear(x, w, w.sum(0)),
    "global norm": lambda x, w, y: tvmops.global_norm(array for array in (x, w)),
    "dense focal": lambda x, w, y: tvmops.sigmoid_focal_loss(x, x > 0, reduction="sum", normalizer=y.sum() + 1),
    "normalized entropy": lambda x, w, y: tvmops.sigmoid_cross_entropy_with_logits(x, x > 0, normalize=True),
    "softmax of probabilities": lambda x, w, y: tvmops.softmax_cross_entropy(x, (x > 0) * 0.5, reduction="sum"),
    "2.5-norm": lambda x, w, y: tvmops.p_norm(x, 2.5, axis=0, keepdims=True),
    "boxes": lambda x, w, y: tvmops.box_iou_loss(x[:, :4], [-0.5, -1, 1, 2], kind="diou"),
    "Dice": lambda x, w, y: tvmops.dice_loss(x, x > 0, squared=True),
    "quality": lambda x, w, y: tvmops.quality_focal_loss(x, y, 0.75, reduction="sum", normalizer=x.shape[0]),
    "own loss": lambda x, w, y: huber(x, w[0], delta=0.5, reduction="mean"),
    "own norm": lambda x, w, y: rms_norm(x, w[0]),
    "own row loss": lambda x, w, y: examples.multi_margin_loss(x, y),
}
COMPANIONS = {
    "own_grad": lambda x, w, y: rms_norm.grad(x, x, w[0]),
    "own_and_grad": lambda x, w, y: huber.and_grad(x, 0.0, reduction="sum"),
    "boxes_grad": lambda x, w, y: tvmops.box_iou_loss_grad(x[:, 0], x[:, :4], x[:, 1:]),
    "boxes_and_grad": lambda x, w, y: tvmops.box_iou_loss_and_grad(x[:, :4], x[:, 1:], needs=(True, False)),
    "dice_grad": lambda x, w, y: tvmops.dice_loss_grad(2.0, x, x > 0),
    "dice_and_grad": lambda x, w, y: tvmops.dice_loss_and_grad(x, x > 0),
    "quality_grad": lambda x, w, y: tvmops.quality_focal_loss_grad(x, x, x > 0),
    "quality_and_grad": lambda x, w, y: tvmops.quality_focal_loss_and_grad(x, y, 0.5, reduction="mean"),
    "focal_grad": lambda x, w, y: tvmops.sigmoid_focal_loss_grad(x, x, y),
    "focal_and_grad": lambda x, w, y: tvmops.sigmoid_focal_loss_and_grad(x, y, grad_scale=w[0, 0], reduction="mean"),
    "entropy_grad": lambda x, w, y: tvmops.sigmoid_cross_entropy_with_logits_grad(2.0, x, y),
    "entropy_and_grad": lambda x, w, y: tvmops.sigmoid_cross_entropy_with_logits_and_grad(x, y),
    "softmax_grad": lambda x, w, y: tvmops.softmax_cross_entropy_grad(x[:, 0], x, y),
    "softmax_and_grad": lambda x, w, y: tvmops.softmax_cross_entropy_and_grad(x, y, reduction="sum"),
    "softmax_focal_grad": lambda x, w, y: tvmops.softmax_focal_loss_grad(1, x, y),
    "softmax_focal_and_grad": lambda x, w, y: tvmops.softmax_focal_loss_and_grad(x, y),
    "linear_grad": lambda x, w, y: tvmops.linear_cross_entropy_grad(1.0, x, w, y, needs=(False, True, True)),
    "linear_and_grad": lambda x, w, y: tvmops.linear_cross_entropy_and_grad(x, w, y, bias=w[1], reduction="mean"),
    "token_stats_grad": lambda x, w, y: tvmops.linear_token_stats_grad({"entropy": x[:, 0], "log_probs": 2}, x, w, y),
    "divergence_grad": lambda x, w, y: tvmops.linear_divergence_grad(x[:, 0], x, w, -x, w, beta=1),
    "divergence_and_grad": lambda x, w, y: tvmops.linear_divergence_and_grad(x, w, -x, w, return_entropy=True),
    "label_smooth_grad": lambda x, w, y: tvmops.label_smooth_grad(x),
    "p_norm_grad": lambda x, w, y: tvmops.p_norm_grad(x[0], x, axis=0, norm=tvmops.p_norm(x, axis=0)),
    "normalize_grad": lambda x, w, y: tvmops.normalize_grad(2.0, x),
    "mul_grad": lambda x, w, y: tvmops.mul_grad(x, x, w),
    "layer_grad": lambda x, w, y: linear_grad(x, x, w, w[0]),
}
