"""Ten operators, each written as a formula. To check one against NumPy:

tvmops verify --import examples/more_operators.py gelu
"""

import math

import tvmops
from tvmops import lang


@tvmops.elementwise
def gelu(x, *, approximate="none"):
    if approximate == "tanh":
        return 0.5 * x * (1 + lang.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + lang.erf(x / math.sqrt(2)))


@tvmops.elementwise
def mish(x):
    return x * lang.tanh(lang.softplus(x))


@tvmops.elementwise
def elu(x, *, alpha=1.0):
    return lang.where(x > 0, x, alpha * lang.expm1(x))


@tvmops.elementwise
def dynamic_tanh(x, steepness, weight, bias):
    return weight * lang.tanh(steepness * x) + bias


@tvmops.elementwise(loss=True, ranges={"variance": (0.1, 4)})
def gaussian_nll(mean, target, variance, *, eps=1e-6):
    variance = lang.maximum(variance, eps)
    return 0.5 * (lang.log(variance) + (mean - target) ** 2 / variance)


@tvmops.rowwise
def layer_norm(x, weight=None, bias=None, *, eps=1e-5):
    centred = x - lang.mean(x)
    y = centred * lang.rsqrt(lang.mean(centred * centred) + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@tvmops.rowwise(ranges={"length": range(1, 4)})
def padded_softmax(scores, length: lang.PerRow, *, scale=1.0):
    scores = lang.where(lang.column() < length, scale * scores, -math.inf)
    weights = lang.exp(scores - lang.stop_gradient(lang.max(scores)))
    return weights / lang.sum(weights)


@tvmops.rowwise(loss=True, ranges={"same": range(-1, 2, 2)})
def cosine_embedding_loss(a, b, same: lang.PerRow, *, margin=0.0):
    cosine = lang.sum(a * b) * lang.rsqrt((lang.sum(a * a) + 1e-12) * (lang.sum(b * b) + 1e-12))
    return lang.where(same == 1, 1 - cosine, lang.maximum(cosine - margin, 0))


@tvmops.rowwise(loss=True)
def multi_margin_loss(scores, labels: lang.PerRow, *, margin=1.0):
    excess = lang.maximum(margin - lang.take(scores, labels) + scores, 0)
    return lang.mean(lang.where(lang.column() == labels, 0, excess))


@tvmops.rowwise(loss=True)
def centre_distance(boxes, points):
    """Boxes have four corners' coordinates, and points two."""
    dx, dy = (boxes[0] + boxes[2]) / 2 - points[0], (boxes[1] + boxes[3]) / 2 - points[1]
    return lang.sqrt(dx * dx + dy * dy)
