"""The divergence of a student's softmax s from a teacher's t, in a form that keeps its digits as the two draw near.

A Kullback-Leibler divergence ``Σ p·log(p/q)`` has terms of both signs, each as large as ``p - q``, and a sum as small
as the square of that. Since ``Σ (q - p)`` is 0, each term may gain its own ``q - p``, which leaves none negative.
The logarithm of the ratio comes from the difference of the logits, and never from that of two rounded logarithms.
"""

from __future__ import annotations

import math

from tvmops.lang import elementary
from tvmops.lang.field import Field, at_least, at_most, fma, where
from tvmops.lang.graph import Graph, Reduce, Step
from tvmops.lang.vector_math import FORMATS, exp_of_minus, scaled
from tvmops.ops.families.head import pieces
from tvmops.ops.families.softmax_steps import Softmax

#: The highest power that the series of `_excess` needs for an argument of 1.
_LAST_POWER = {"float32": 10, "float64": 18}


def _excess(u: Field) -> Field:
    """``eᵘ - 1 - u``, for ``|u| < 1``."""
    highest, *others = (1 / math.factorial(power) for power in range(_LAST_POWER[u.dtype], 1, -1))
    series = fma(u, highest, others[0])
    for coefficient in others[1:]:
        series = fma(series, u, coefficient)
    return series * (u * u)


def _difference(p: Field, q: Field, log_ratio: Field) -> Field:
    """``p - q``, given ``log(p / q)``."""
    return where(abs(log_ratio) < 1, q * (log_ratio + _excess(log_ratio)), p - q)


def _term(p: Field, q: Field, log_ratio: Field) -> Field:
    """``p·log(p / q) + q - p``."""
    return where(abs(log_ratio) < 1, p * _excess(-log_ratio), scaled(p, log_ratio) + (q - p))


def _log_ratio(teacher_z: Field, z: Field, teacher: Softmax, student: Softmax) -> Field:
    """``log(t / s)``. It is finite for a class that both have masked."""
    of_decays = where(teacher_z.equals(z), 0, teacher_z - z) - (teacher.peak - student.peak)
    growth = student.sum(_difference(teacher.decay, student.decay, of_decays)) / student.whole
    return of_decays - where(abs(growth) < 0.5, elementary.log1p(growth), teacher.log_whole - student.log_whole)


def _against_mixture(beta: Field, rest: Field, log_ratio: Field) -> tuple[Field, Field]:
    """``log(t / m)`` and ``log(s / m)``, where ``m = beta·t + rest·s``."""
    leads, distance = log_ratio > 0, abs(log_ratio)
    # The smaller of t and s over the larger, 1 less that, and the shares that the two have in m.
    ratio = exp_of_minus(distance)
    lack = where(distance < 1, distance - _excess(-distance), 1 - ratio)
    of_larger, of_smaller = where(leads, beta, rest), where(leads, rest, beta)
    above = at_most(elementary.log1p(of_smaller * lack / fma(of_smaller, ratio, of_larger)), distance)
    below = -at_most(elementary.log1p(of_larger * lack / ratio), distance)
    return where(leads, above, below), where(leads, below, above)


def both(graph: Graph) -> list[Step]:
    """A chunk's losses and entropies, and the gradient by the student's product, which may take its place."""
    axes, real = graph.axes("rows classes"), graph.precision
    z, teacher_z = pieces.logits_of(graph, axes), pieces.logits_of(graph, axes, "teacher_")
    student, teacher = Softmax(z, axes[1]), Softmax(teacher_z, axes[1])
    s, t = (one.decay * (1 / one.whole) for one in (student, teacher))
    log_ratio = _log_ratio(teacher_z, z, teacher, student)
    if graph.variant == "forward":
        loss, slope = student.sum(_term(t, s, log_ratio)), -_difference(t, s, log_ratio)
    elif graph.variant == "reverse":
        loss = student.sum(_term(s, t, -log_ratio))
        slope = scaled(s, -log_ratio - loss)
    else:
        beta = at_least(graph.number("beta").astype(real), FORMATS[real].smallest)
        rest = (1 - graph.number("beta")).astype(real)
        m, (of_teacher, of_student) = fma(t, beta, s * rest), _against_mixture(beta, rest, log_ratio)
        own = student.sum(_term(s, m, of_student))
        loss = beta * student.sum(_term(t, m, of_teacher)) + rest * own
        slope = scaled(s, of_student - own) * rest
    share = graph.array("share", axes[:1])
    factor = scaled(share, graph.array("upstream", axes[:1])) * pieces.logit_scale(graph)
    stores = {
        "losses": scaled(share, loss),
        "entropy": student.log_whole + student.spread() / student.whole,
        **pieces.dlogits_stores(scaled(factor, slope)),
    }
    return [Reduce(axes, stores, flush_subnormals=True, limits={axes[0]: pieces.kept_rows(graph)}, is_steady=True)]
