"""The reference, cases and benchmarks of the norm over many arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tvmops.checks import p_norm
from tvmops.checks.suite import Benchmark, Case, Exact, Random, Suite, Values, real, stored

#: GPT-2's parameters: its embeddings, its twelve layers, and its last layer norm.
_LAYER = (
    (768,),
    (768,),
    (768, 2304),
    (2304,),
    (768, 768),
    (768,),
    (768,),
    (768,),
    (768, 3072),
    (3072,),
    (3072, 768),
    (768,),
)
_GPT2 = ((50_257, 768), (1024, 768), *_LAYER * 12, (768,), (768,))
SIZE = sum(map(math.prod, _GPT2))


def reference(arrays: Sequence[Values], p: float = 2.0) -> Exact:
    """The norm of all elements."""
    exact: Exact = p_norm.SUITE.reference(
        np.concatenate([np.zeros(0), *(real(values).ravel() for values in arrays)]), p
    )
    # A float64 result has only the accuracy of the narrower arrays that it comes from.
    is_mixed = len({values.dtype.name == "float64" for values in arrays}) > 1
    return exact._replace(slack=exact.bound / 1e-12) if is_mixed else exact


def _gradients(grad_output: Values, arrays: Sequence[Values], p: float = 2.0) -> tuple[Exact, ...]:
    (exact,) = p_norm.gradients(grad_output, np.concatenate([real(values).ravel() for values in arrays]), p)
    pieces = np.split(exact.value, np.cumsum([values.size for values in arrays])[:-1])
    shaped = (piece.reshape(values.shape) for piece, values in zip(pieces, arrays, strict=True))
    return tuple(exact._replace(value=piece, magnitude=np.abs(piece)) for piece in shaped)


def cases(random: Random, dtype: str) -> Iterator[Case]:
    """Lists of arrays in every layout."""
    shapes = ((37, 91), (0, 3), (), (70_001,), (5, 8), (300, 7), (9, 4))
    for number, p in enumerate((2.0, 2.0, 1.0, 0.0, math.inf, -math.inf, 2.5, 0.4, -1.0, 3.0)):
        arrays = [stored(random.standard_normal(shape), dtype) for shape in shapes]
        arrays[0], arrays[-3:] = arrays[0].T, (arrays[-3][::-1, ::2], arrays[-2][::-1, 2], arrays[-1][:, ::2])
        yield Case((arrays if number else arrays[:1],), {"p": p})
    # More than a GPU's table holds.
    yield Case(([stored(random.standard_normal(size), dtype) for size in range(1, 700, 10)],), {})
    for odd in (math.inf, math.nan, 0):
        yield Case(([stored([0, odd], dtype), stored([3 * odd], dtype)],), {})


def gradients_of_gpt2(random: Random, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """GPT-2's 148 arrays, shortened in proportion if `shape` asks for fewer values."""
    shapes = ((math.ceil(first * min(shape[0] / SIZE, 1)), *rest) for first, *rest in _GPT2)
    return ([random.standard_normal(own, np.float32) for own in shapes],)


def numpy_formula(arrays: Sequence[Values]) -> tuple[Values, Callable[[Values], tuple[Values, ...]]]:
    """The 2-norm."""
    return np.sqrt(sum(np.vdot(values, values) for values in arrays)), lambda _: ()


SUITE = Suite(
    cases=cases,
    reference=reference,
    reference_gradients=_gradients,
    benchmarks=(Benchmark("global norm, 148 arrays", (SIZE,), gradients_of_gpt2, 1, 1.5),),
    torch_formula=lambda torch, arrays: torch.nn.utils.get_total_norm(arrays),
    numpy_formula=numpy_formula,
    differentiable=0,
)
