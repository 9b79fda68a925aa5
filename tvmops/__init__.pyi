# Written by tools/write_stub.py.
from collections.abc import Iterable, Sequence
from typing import Any

from tvmops import lang as lang
from tvmops import torch as torch
from tvmops.errors import Error as Error
from tvmops.ops.decorators import elementwise as elementwise
from tvmops.ops.decorators import rowwise as rowwise
from tvmops.runtime.kernels import load_bundle as load_bundle
from tvmops.tuning.api import tune as tune

__version__: str

def box_iou_loss(
    boxes: Any,
    targets: Any,
    *,
    kind: str = "giou",
    eps: float = 1e-07,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """1 minus the ``"iou"``, ``"giou"``, ``"diou"`` or ``"ciou"`` of each box and its target, as in torchvision.

    Both are ``[..., 4]``, as the corners ``x1, y1, x2, y2``. Their other axes broadcast, and are the result's.

    >>> box_iou_loss([[0.0, 0, 2, 2], [3, 0, 4, 2]], [0.0, 0, 1, 2], eps=0)
    array([0.5, 1.5])
    """

def box_iou_loss_grad(
    grad_output: Any,
    boxes: Any,
    targets: Any,
    *,
    kind: str = "giou",
    eps: float = 1e-07,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    needs: Sequence[bool] | None = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """A tuple with the gradient of `box_iou_loss` by each array, or None where it has none."""

def box_iou_loss_and_grad(
    boxes: Any,
    targets: Any,
    *,
    kind: str = "giou",
    eps: float = 1e-07,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    grad_scale: Any = 1.0,
    needs: Sequence[bool] | None = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The loss `box_iou_loss`, and a tuple of the gradients of its sum, times `grad_scale`."""

def clip_by_global_norm_(
    arrays: Iterable[Any],
    max_norm: float,
    p: float = 2.0,
    *,
    eps: float = 0.0,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """Scale `arrays` in place by ``min(1, max_norm / (norm + eps))``, and return their `global_norm` from before.

    Nothing is written if that factor is 1 or the norm is not finite. On a device, nothing waits for the norm.

    >>> gradients = [np.float32([3, 0]), np.float16([4])]
    >>> float(clip_by_global_norm_(gradients, 2.5)), gradients
    (5.0, [array([1.5, 0. ], dtype=float32), array([2.], dtype=float16)])
    """

def dice_loss(
    logits: Any,
    labels: Any,
    *,
    smooth: float = 1.0,
    squared: bool = False,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """``1 - (2Σpz + smooth) / (Σp + Σz + smooth)`` over the last axis, with ``p = σ(logits)`` and the labels z.

    With `squared`, the sums below the line are of squares. The other axes broadcast, and are the result's.

    >>> dice_loss([[0.0, 0.0], [50, -50]], [1, 0], smooth=0).round(4)
    array([0.5, 0. ])
    """

def dice_loss_grad(
    grad_output: Any,
    logits: Any,
    labels: Any,
    *,
    smooth: float = 1.0,
    squared: bool = False,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    needs: Sequence[bool] | None = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """A tuple with the gradient of `dice_loss` by each array, or None where it has none."""

def dice_loss_and_grad(
    logits: Any,
    labels: Any,
    *,
    smooth: float = 1.0,
    squared: bool = False,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    grad_scale: Any = 1.0,
    needs: Sequence[bool] | None = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The loss `dice_loss`, and a tuple of the gradients of its sum, times `grad_scale`."""

def distribution_focal_loss(
    logits: Any,
    positions: Any,
    *,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The softmax cross-entropies of the two bins around each row's position, weighted by their nearness to it.

    `logits` is ``[..., bins]``. `positions` has one value for each row, from 0 to ``bins - 1``; any other gives NaN.

    >>> distribution_focal_loss(np.log([[0.5, 0.25, 0.25]]), [0.5]).round(4)
    array([1.0397])
    """

def distribution_focal_loss_grad(
    grad_output: Any,
    logits: Any,
    positions: Any,
    *,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    needs: Sequence[bool] | None = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """A tuple with the gradient of `distribution_focal_loss` by each array, or None where it has none."""

def distribution_focal_loss_and_grad(
    logits: Any,
    positions: Any,
    *,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    grad_scale: Any = 1.0,
    needs: Sequence[bool] | None = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The loss `distribution_focal_loss`, and a tuple of the gradients of its sum, times `grad_scale`."""

def global_norm(arrays: Iterable[Any], p: float = 2.0, *, target: str | None = None, out: Any = None) -> Any:
    """The p-norm of all elements of `arrays`, which may differ in shape and type.

    The result is float64 if one of them is, and else float32. It has the kind and the device of the first.

    >>> global_norm([np.float16([[3]]), np.float32([4, 0])])
    array(5., dtype=float32)
    """

def label_smooth(
    x: Any, prior_dist: Any = None, *, epsilon: float = 0.1, target: str | None = None, out: Any = None
) -> Any:
    """``(1-ε)·x + ε·prior``, in the shape of x.

    `prior_dist` broadcasts to x, and is ``1 / x.shape[-1]`` by default. Integer or bool labels give float32.

    >>> label_smooth([[0, 1, 0, 0]], epsilon=0.2)
    array([[0.05, 0.85, 0.05, 0.05]], dtype=float32)
    """

def label_smooth_grad(grad_output: Any, *, epsilon: float = 0.1, target: str | None = None, out: Any = None) -> Any:
    """The gradient of `label_smooth` by x: ``(1-ε)·grad_output``.

    >>> label_smooth_grad([1.0, -2.0], epsilon=0.25)
    array([ 0.75, -1.5 ])
    """

def linear_cross_entropy(
    x: Any,
    w: Any,
    labels: Any,
    *,
    bias: Any = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """`softmax_cross_entropy` of the logits ``x @ w.T + bias``, which are made a chunk of rows at a time.

    x has the shape ``[..., features]``, w ``[classes, features]``, and the class labels ``x.shape[:-1]``. The
    logits are multiplied by `logit_scale`, and then capped as ``softcap · tanh(logits / softcap)``. Each row's loss
    gains ``z_loss · logsumexp(logits)²``. A row that is ignored, or whose `sample_weight` is 0, is skipped.

    >>> float(linear_cross_entropy(np.ones((2, 3)), np.zeros((4, 3)), [0, 3], reduction="mean").round(4))
    1.3863
    """

def linear_cross_entropy_grad(
    grad_output: Any,
    x: Any,
    w: Any,
    labels: Any,
    *,
    bias: Any = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    reduction: str = "none",
    normalizer: Any = None,
    needs: tuple[bool, bool, bool] = (True, True, True),
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The gradients ``(dx, dw, dbias)`` of `linear_cross_entropy`. In the triple `out`, None asks for a new array.

    One that `needs` leaves out is None and costs nothing, and so is dbias without a bias.

    >>> linear_cross_entropy_grad(1.0, [[1.0, 2.0]], np.zeros((2, 2)), [0], needs=(False, True, True))
    (None, array([[-0.5, -1. ],
           [ 0.5,  1. ]]), None)
    """

def linear_cross_entropy_and_grad(
    x: Any,
    w: Any,
    labels: Any,
    *,
    bias: Any = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    reduction: str = "none",
    normalizer: Any = None,
    grad_scale: Any = 1.0,
    needs: tuple[bool, bool, bool] = (True, True, True),
    target: str | None = None,
    out: Any = None,
) -> Any:
    """`linear_cross_entropy`, and `grad_scale` times the gradients of its sum, in three matrix products.

    >>> loss, (dx, dw, dbias) = linear_cross_entropy_and_grad([[1.0]], np.zeros((2, 1)), [0], bias=np.zeros(2))
    >>> loss.round(4), dbias
    (array([0.6931]), array([-0.5,  0.5]))
    """

def linear_divergence(
    x: Any,
    w: Any,
    teacher_x: Any,
    teacher_w: Any,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    bias: Any = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_bias: Any = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    return_entropy: bool = False,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """For each row, how far the student's softmax s is from the teacher's t. Only the student has gradients.

    Each has its logits as in `linear_token_stats`. A `beta` of 0 gives KL(t‖s), and 1 gives KL(s‖t). Between them
    it is ``β·KL(t‖m) + (1-β)·KL(s‖m)``, with ``m = β·t + (1-β)·s``. A row whose `sample_weight` is 0 is skipped.
    `return_entropy` gives ``(loss, entropy)``, with the entropy of s for each row.

    >>> float(linear_divergence([1.0], [[0.0], [0.0]], [1.0], [[0.0], [1e-9]]).round(24))
    1.25e-19
    """

def linear_divergence_grad(
    grad_output: Any,
    x: Any,
    w: Any,
    teacher_x: Any,
    teacher_w: Any,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    bias: Any = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_bias: Any = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    return_entropy: bool = False,
    needs: tuple[bool, bool, bool] = (True, True, True),
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The student's gradients ``(dx, dw, dbias)`` of `linear_divergence`, for the upstream gradient of the loss.

    One that `needs` leaves out is None and costs nothing, and so is dbias without a bias.

    >>> linear_divergence_grad(1.0, [1.0], [[0.0], [0.0]], [1.0], [[0.0], [np.log(3)]])[1]
    array([[ 0.25],
           [-0.25]])
    """

def linear_divergence_and_grad(
    x: Any,
    w: Any,
    teacher_x: Any,
    teacher_w: Any,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    bias: Any = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_bias: Any = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    return_entropy: bool = False,
    grad_scale: Any = 1.0,
    needs: tuple[bool, bool, bool] = (True, True, True),
    target: str | None = None,
    out: Any = None,
) -> Any:
    """`linear_divergence`, and `grad_scale` times the gradients of the loss's sum, in four matrix products.

    >>> loss, (dx, dw, _) = linear_divergence_and_grad([1.0], [[0.0], [0.0]], [1.0], [[0.0], [np.log(3)]], beta=0.5)
    >>> float(loss.round(4)), dw.round(4).tolist()
    (0.0338, [[0.0639], [-0.0639]])
    """

def linear_token_stats(
    x: Any,
    w: Any,
    labels: Any,
    *,
    bias: Any = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    ignore_index: int | None = -100,
    outputs: tuple[str, ...] = ("log_probs",),
    target: str | None = None,
    out: Any = None,
) -> Any:
    """A dict of the `outputs`, each with a value for each row of the logits ``x @ w.T + bias``.

    The arguments are those of `linear_cross_entropy`, and the capped logits are divided by `temperature`. The
    outputs ``log_probs`` (at the label), ``entropy`` and ``logsumexp`` have gradients. ``argmax``, ``mean_logits``
    and ``log_sum_sq_probs`` have none. An ignored row is skipped, and gives 0, or `ignore_index` for ``argmax``.

    >>> linear_token_stats(np.ones((2, 3)), np.zeros((4, 3)), [3, -100], outputs=("entropy", "argmax"))
    {'entropy': array([1.38629436, 0.        ]), 'argmax': array([   0, -100])}
    """

def linear_token_stats_grad(
    grad_output: Any,
    x: Any,
    w: Any,
    labels: Any,
    *,
    bias: Any = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    ignore_index: int | None = -100,
    outputs: tuple[str, ...] = ("log_probs",),
    needs: tuple[bool, bool, bool] = (True, True, True),
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The gradients ``(dx, dw, dbias)`` of `linear_token_stats`, for a dict of upstream gradients by output.

    One that `needs` leaves out is None and costs nothing, and so is dbias without a bias.

    >>> linear_token_stats_grad({"log_probs": 1.0}, [[1.0, 2.0]], np.zeros((2, 2)), [0])[1]
    array([[ 0.5,  1. ],
           [-0.5, -1. ]])
    """

def mul(
    x: Any, y: Any, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1, target: str | None = None, out: Any = None
) -> Any:
    """The product of x and y, each read as a matrix whose rows are its first ``*_num_col_dims`` axes.

    With a and b for those two numbers, the result has the shape ``x.shape[:a] + y.shape[b:]``.

    >>> mul(np.ones((2, 3, 4)), np.ones((12, 2)))
    array([[12., 12.],
           [12., 12.]])
    """

def mul_grad(
    grad_output: Any,
    x: Any,
    y: Any,
    *,
    x_num_col_dims: int = 1,
    y_num_col_dims: int = 1,
    needs: tuple[bool, bool] = (True, True),
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The gradients of `mul`: ``dx = grad_output·yᵀ`` and ``dy = xᵀ·grad_output``, in the shapes of x and y.

    One that `needs` leaves out is None, and costs nothing. `out` is a pair, in which None asks for a new array.

    >>> mul_grad([[1.0]], [[1.0, 2.0]], [[3.0], [4.0]], needs=(True, False))
    (array([[3., 4.]]), None)
    """

def normalize(
    x: Any,
    p: float = 2.0,
    *,
    axis: int | Sequence[int] | None = -1,
    eps: float = 1e-12,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """``x / max(p_norm(x, p, axis=axis), eps)``, in the shape of x. The norm need not fit the type of x.

    >>> normalize(np.array([[3e20, 4e20], [0, 0]], np.float32))
    array([[0.6, 0.8],
           [0. , 0. ]], dtype=float32)
    """

def normalize_grad(
    grad_output: Any,
    x: Any,
    p: float = 2.0,
    *,
    axis: int | Sequence[int] | None = -1,
    eps: float = 1e-12,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The gradient of `normalize`. Where the norm is below `eps`, it is ``grad_output / eps``.

    `grad_output` is a number, or an array of the type of x that broadcasts to it. At p = ±inf, ties share the slope.

    >>> normalize_grad([1.0, 0.0], [3.0, 4.0])
    array([ 0.128, -0.096])
    """

def p_norm(
    x: Any,
    p: float = 2.0,
    *,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    ties: str = "all",
    target: str | None = None,
    out: Any = None,
) -> Any:
    """``(Σ|x|ᵖ)^(1/p)`` over `axis`, by default over the whole array. Nothing overflows or underflows on the way.

    p = 0 counts the non-zeros, and p = ±inf gives the largest or smallest |x|. There, the gradient goes in full to
    every tie (``ties="all"``) or is shared among them (``"split"``).

    >>> p_norm(np.array([[3e20, 4e20], [0, 1]], np.float32), axis=1)
    array([5.e+20, 1.e+00], dtype=float32)
    """

def p_norm_grad(
    grad_output: Any,
    x: Any,
    p: float = 2.0,
    *,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    ties: str = "all",
    norm: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The gradient of `p_norm`: ``grad_output · sign(x) · (|x| / norm)^(p-1)``, and 0 where x or the norm is 0.

    `grad_output` is a number, or broadcasts to the norm. `norm` is the forward result, which saves a pass over x.

    >>> p_norm_grad(1.0, [3.0, -4.0])
    array([ 0.6, -0.8])
    """

def quality_focal_loss(
    logits: Any,
    labels: Any,
    quality: Any = None,
    *,
    beta: float = 2.0,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """``|z - σ(x)|^β`` times the sigmoid cross-entropy, for each element of `logits`.

    `labels` are the z, and broadcast. With `quality`, both have one value for each row: z is the quality in the column
    that the label names, and 0 elsewhere. A label that names no column is background.

    >>> quality_focal_loss(np.zeros((2, 2)), [0, 2], [0.75, 0.0]).round(4)
    array([[0.0433, 0.1733],
           [0.1733, 0.1733]])
    """

def quality_focal_loss_grad(
    grad_output: Any,
    logits: Any,
    labels: Any,
    quality: Any = None,
    *,
    beta: float = 2.0,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    needs: Sequence[bool] | None = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """A tuple with the gradient of `quality_focal_loss` by each array, or None where it has none."""

def quality_focal_loss_and_grad(
    logits: Any,
    labels: Any,
    quality: Any = None,
    *,
    beta: float = 2.0,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    grad_scale: Any = 1.0,
    needs: Sequence[bool] | None = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The loss `quality_focal_loss`, and a tuple of the gradients of its sum, times `grad_scale`."""

def sigmoid_cross_entropy_with_logits(
    logits: Any,
    labels: Any,
    *,
    pos_weight: Any = None,
    normalize: bool = False,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    label_kind: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """``w·z·softplus(-x) + (1-z)·softplus(x)`` for each logit x, or the sum or mean of that.

    Dense labels have the shape of the logits and give z. Class labels have one axis fewer and lie in ``[0, C]``: z
    is 1 for that class and 0 elsewhere, and C is background. w is `pos_weight`, which broadcasts to the logits.

    `sample_weight` is per row if it has the shape of class labels, and else broadcasts to the logits. The mean
    divides by the labels that are not `ignore_index`, or by `normalizer`. `normalize` makes that count the
    normalizer.

    >>> sigmoid_cross_entropy_with_logits([0.0, 3.0, -np.inf], [1, -100, 0]).round(4)
    array([0.6931, 0.    , 0.    ])
    """

def sigmoid_cross_entropy_with_logits_grad(
    grad_output: Any,
    logits: Any,
    labels: Any,
    *,
    pos_weight: Any = None,
    normalize: bool = False,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    label_kind: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The gradient of `sigmoid_cross_entropy_with_logits` by the logits: ``(1-z)·σ(x) - w·z·σ(-x)``, scaled.

    `grad_output` is a number, or broadcasts to the loss.

    >>> sigmoid_cross_entropy_with_logits_grad(1.0, [0.0, 0.0], [0, 1])
    array([ 0.5, -0.5])
    """

def sigmoid_cross_entropy_with_logits_and_grad(
    logits: Any,
    labels: Any,
    *,
    pos_weight: Any = None,
    normalize: bool = False,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    label_kind: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    grad_scale: Any = 1.0,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """`sigmoid_cross_entropy_with_logits`, and `grad_scale` times the gradient of its sum, in one pass.

    The scale applies before the gradient is rounded. `out` receives the gradient.

    >>> loss, dlogits = sigmoid_cross_entropy_with_logits_and_grad([0.0, 0.0], [0, 1], reduction="mean")
    >>> round(float(loss), 4), dlogits
    (0.6931, array([ 0.25, -0.25]))
    """

def sigmoid_focal_loss(
    logits: Any,
    labels: Any,
    *,
    gamma: float = 2.0,
    alpha: float | None = 0.25,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    label_kind: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The focal loss of each logit, or their sum or mean.

    *Class labels* have the shape ``logits.shape[:-1]`` and lie in ``[0, C]``, where C is background. With
    ``s = -x`` and ``a = alpha`` for the labelled class, and ``s = x`` and ``a = 1 - alpha`` for the others, the
    loss is ``a · σ(s)^γ · softplus(s)``. `weight`, of length C or C + 1, scales a whole row by ``weight[label]``.

    *Dense labels* z have the shape of the logits and lie in ``[0, 1]``. The loss is
    ``(alpha·z + (1-alpha)(1-z)) · (z·σ(-x) + (1-z)·σ(x))^γ · (z·softplus(-x) + (1-z)·softplus(x))``.

    ``alpha=None`` makes the first factor 1. `sample_weight` is per row if it has the shape of class labels, and
    else broadcasts to the logits. The mean divides by the labels that are not `ignore_index`, or by `normalizer`.

    >>> logits = np.array([[2.0, -1.0], [0.5, 0.5]], np.float32)
    >>> sigmoid_focal_loss(logits, [0, 2]).round(4)
    array([[0.0005, 0.017 ],
           [0.2831, 0.2831]], dtype=float32)
    """

def sigmoid_focal_loss_grad(
    grad_output: Any,
    logits: Any,
    labels: Any,
    *,
    gamma: float = 2.0,
    alpha: float | None = 0.25,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    label_kind: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The gradient of `sigmoid_focal_loss` by the logits, in their shape and type.

    `grad_output` is a number, or broadcasts to the loss. With class labels, the loss's derivative by s is
    ``a · σ(s)^γ · (σ(s) + γ · σ(-s) · softplus(s))``.

    >>> sigmoid_focal_loss_grad(1.0, np.array([[2.0, -1.0]]), [0], reduction="sum").round(4)
    array([[-0.0012,  0.0394]])
    """

def sigmoid_focal_loss_and_grad(
    logits: Any,
    labels: Any,
    *,
    gamma: float = 2.0,
    alpha: float | None = 0.25,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    label_kind: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    grad_scale: Any = 1.0,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """`sigmoid_focal_loss`, and `grad_scale` times the gradient of its sum, in one pass over the logits.

    The scale applies before the gradient is rounded. `out` receives the gradient.

    >>> loss, dlogits = sigmoid_focal_loss_and_grad(np.array([[2.0, -1.0]]), [0], reduction="sum", grad_scale=10)
    >>> round(float(loss), 4), dlogits.round(3)
    (0.0174, array([[-0.012,  0.394]]))
    """

def smooth_l1_loss(
    x: Any,
    y: Any,
    *,
    beta: float = 1.0,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """``d²/2β`` where ``d = |x - y|`` is below `beta`, and else ``d - β/2``. ``beta=0`` is the L1 loss.

    `x` and `y` broadcast.

    >>> smooth_l1_loss([0.5, -3.0], 0.0)
    array([0.125, 2.5  ])
    """

def smooth_l1_loss_grad(
    grad_output: Any,
    x: Any,
    y: Any,
    *,
    beta: float = 1.0,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    needs: Sequence[bool] | None = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """A tuple with the gradient of `smooth_l1_loss` by each array, or None where it has none."""

def smooth_l1_loss_and_grad(
    x: Any,
    y: Any,
    *,
    beta: float = 1.0,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    grad_scale: Any = 1.0,
    needs: Sequence[bool] | None = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The loss `smooth_l1_loss`, and a tuple of the gradients of its sum, times `grad_scale`."""

def softmax_cross_entropy(
    logits: Any,
    labels: Any,
    *,
    axis: int = -1,
    label_smoothing: float = 0.0,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """``-Σ t·log softmax(logits)`` over the classes on `axis`: for each row, or summed, or averaged.

    *Class labels* have the shape of the logits without `axis`, and lie in ``[0, C)``. *Probabilities* have the
    shape of the logits. With q for either as probabilities, ``t = weight · ((1-ε)·q + ε/C)``, where ε is
    `label_smoothing`.

    As in PyTorch, the mean divides by the sum of ``weight[label]`` over the rows that are not ignored, and with
    probabilities by the rows. A logit of -inf masks its class.

    >>> softmax_cross_entropy(np.array([[20, 0], [0, 0]], np.float32), [0, 1]).astype(float).round(11).tolist()[0]
    2.06e-09
    """

def softmax_cross_entropy_grad(
    grad_output: Any,
    logits: Any,
    labels: Any,
    *,
    axis: int = -1,
    label_smoothing: float = 0.0,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The gradient of `softmax_cross_entropy` by the logits: ``grad_output · (softmax(logits)·Σt - t)``.

    >>> softmax_cross_entropy_grad(1.0, np.zeros((1, 4)), [2])
    array([[ 0.25,  0.25, -0.75,  0.25]])
    """

def softmax_cross_entropy_and_grad(
    logits: Any,
    labels: Any,
    *,
    axis: int = -1,
    label_smoothing: float = 0.0,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    grad_scale: Any = 1.0,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """`softmax_cross_entropy`, and `grad_scale` times the gradient of its sum, while each row is in cache.

    The scale applies before the gradient is rounded. `out` receives the gradient, and may be the logits.

    >>> loss, dlogits = softmax_cross_entropy_and_grad(np.zeros((1, 2)), [0], label_smoothing=0.5, reduction="sum")
    >>> round(float(loss), 4), dlogits
    (0.6931, array([[-0.25,  0.25]]))
    """

def softmax_focal_loss(
    logits: Any,
    labels: Any,
    *,
    gamma: float = 2.0,
    alpha: float | None = 0.25,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """``-alpha · weight[label] · (1-p)^γ · log p`` for each row, where p is the softmax of its label.

    The classes are the last axis, and labels lie in ``[0, C)``. The mean divides by the rows that are not ignored.

    >>> softmax_focal_loss(np.zeros((1, 2)), [0]).round(4)
    array([0.0433])
    """

def softmax_focal_loss_grad(
    grad_output: Any,
    logits: Any,
    labels: Any,
    *,
    gamma: float = 2.0,
    alpha: float | None = 0.25,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The gradient of `softmax_focal_loss` by the logits. `grad_output` is a number, or broadcasts to the loss.

    >>> softmax_focal_loss_grad(1.0, np.zeros((1, 2)), [0]).round(4)
    array([[-0.0746,  0.0746]])
    """

def softmax_focal_loss_and_grad(
    logits: Any,
    labels: Any,
    *,
    gamma: float = 2.0,
    alpha: float | None = 0.25,
    weight: Any = None,
    sample_weight: Any = None,
    ignore_index: int | None = -100,
    negative_labels: str | None = None,
    reduction: str = "none",
    normalizer: Any = None,
    grad_scale: Any = 1.0,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """`softmax_focal_loss`, and `grad_scale` times the gradient of its sum, while each row is in cache.

    >>> loss, dlogits = softmax_focal_loss_and_grad(np.zeros((1, 2)), [0], gamma=0, alpha=None, reduction="sum")
    >>> round(float(loss), 4), dlogits
    (0.6931, array([[-0.5,  0.5]]))
    """

def varifocal_loss(
    logits: Any,
    labels: Any,
    *,
    alpha: float = 0.75,
    gamma: float = 2.0,
    iou_weighted: bool = True,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The sigmoid cross-entropy times z where the label z is above 0, and else times ``alpha·σ(x)^γ``.

    Without `iou_weighted`, the first factor is 1. `logits` and `labels` broadcast.

    >>> varifocal_loss([0.0, 0.0], [0.5, 0.0]).round(4)
    array([0.3466, 0.13  ])
    """

def varifocal_loss_grad(
    grad_output: Any,
    logits: Any,
    labels: Any,
    *,
    alpha: float = 0.75,
    gamma: float = 2.0,
    iou_weighted: bool = True,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    needs: Sequence[bool] | None = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """A tuple with the gradient of `varifocal_loss` by each array, or None where it has none."""

def varifocal_loss_and_grad(
    logits: Any,
    labels: Any,
    *,
    alpha: float = 0.75,
    gamma: float = 2.0,
    iou_weighted: bool = True,
    sample_weight: Any = None,
    reduction: str = "none",
    normalizer: Any = None,
    grad_scale: Any = 1.0,
    needs: Sequence[bool] | None = None,
    target: str | None = None,
    out: Any = None,
) -> Any:
    """The loss `varifocal_loss`, and a tuple of the gradients of its sum, times `grad_scale`."""
