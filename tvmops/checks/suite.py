"""`Suite`: everything that is needed to check and to time one operator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tvmops import dtypes
from tvmops.formats.spec import TARGETS

Values: TypeAlias = NDArray[Any]
Random: TypeAlias = np.random.Generator
#: The factor on a benchmark's rows on CUDA, which takes its data past the L2 cache.
CUDA_ROWS = 16


def stored(values: ArrayLike, dtype: str) -> Values:
    """`values`, rounded to `dtype`."""
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(dtypes.NUMPY[dtype])


def real(values: ArrayLike) -> Values:
    """`values` in float64."""
    return np.asarray(values).astype(np.float64)


def times(coefficient: ArrayLike, value: ArrayLike) -> Values:
    """The product, where 0 times infinity is 0."""
    return real(coefficient) * np.where((real(coefficient) == 0) & np.isinf(real(value)), 0, real(value))


class Exact(NamedTuple):
    """A reference result, and the accuracy that is promised for it."""

    value: Values
    #: What the error is relative to: the sum of the terms' magnitudes, where they may cancel.
    magnitude: Values
    #: The relative bound for float32, and the smallest magnitude that it holds for.
    bound: float = 1e-5
    floor: float = 1e-25
    #: A further factor on the bound of every type.
    slack: float = 1.0
    #: For a formula: the error that each value may have, in place of all that.
    allowed: Values | None = None
    #: What the relative bound gains where the terms are rounded to a half type.
    rounding: float = 0.0


def exacts(reference: Exact | list[Exact]) -> list[Exact]:
    """One for each result."""
    return reference if isinstance(reference, list) else [reference]


class Parts(NamedTuple):
    """The loss of each logit or row, and the terms whose sum is its derivative."""

    loss: Values
    slopes: tuple[Values, ...]


class Case(NamedTuple):
    """The arguments of one call."""

    arguments: tuple[Any, ...]
    options: Mapping[str, Any]


class DropIn(NamedTuple):
    """A function of ``tvmops.torch.functional`` that gives one number, and what a user of PyTorch would call."""

    name: str
    #: From the ``torch`` module to a function with the drop-in's parameters.
    peer: Callable[[Any], Callable[..., Any]]
    #: From the ``torch`` module and contiguous tensors to the arguments.
    arrange: Callable[..., Sequence[Any]] = lambda _, *tensors: tensors
    #: Whether the peer is also timed under ``torch.compile``.
    is_compiled: bool = True
    #: Gives our side, where that is no such function.
    ours: Callable[[], Callable[..., Any]] | None = None


@dataclass(frozen=True)
class Benchmark:
    """A benchmark case."""

    name: str
    #: The first argument's shape. A quick run shortens its first axis.
    shape: tuple[int, ...]
    #: Makes the array arguments, in float32 where they take the workload's type, for a shape. For cuda it must also
    #: work on the tensors that `data.OnDevice` draws.
    make: Callable[[Random, tuple[int, ...]], tuple[Any, ...]]
    #: On a CPU: the floor and the goal of the speed-up over the fastest peer.
    floor: float
    goal: float
    options: Mapping[str, Any] = field(default_factory=dict)
    dtype: str = "float32"
    targets: tuple[str, ...] = TARGETS
    #: The rows of a quick run, where the first argument's size is no measure of the work.
    quick_rows: int | None = None
    #: A CPU without this flag leaves the case out.
    cpu_flag: str = ""
    #: Whether the only peer is the operator itself in float32.
    against_float32: bool = False
    #: What is called in the operator's place. `options` are then its own.
    drop_in: DropIn | None = None


def typical(random: Random, name: str, arguments: Mapping[str, Any]) -> Values | None:
    """Values for the array `name` among a workload's arguments: of either sign, but positive for a weight."""
    dtype, shape = arguments[name].dtype, tuple(map(int, arguments[name].shape))
    if dtype not in dtypes.FLOATS:
        return random.integers(1 if shape == () else 0, 2, shape)
    if name in ("x", "y", "logits", "grad_output", "arrays"):
        return random.standard_normal(shape, np.float32)
    return random.uniform(0.5, 1.5, shape)


@dataclass(frozen=True)
class Suite:
    """A module in ``tvmops.checks`` has one of these as ``SUITE``, and its operator's name."""

    #: Calls that reach every kernel of a type.
    cases: Callable[[Random, str], Iterator[Case]]
    #: It takes the arguments of the operator. Where that has several results, it gives a list.
    reference: Callable[..., Any]
    benchmarks: tuple[Benchmark, ...]
    #: The usual formula in PyTorch, which takes the ``torch`` module first.
    torch_formula: Callable[..., Any]
    #: The usual formula in NumPy. It gives the result, and a function from ``grad_output`` to the gradients.
    numpy_formula: Callable[..., tuple[Values, Callable[[Values], tuple[Values, ...]]]]
    #: It takes ``grad_output`` before those arguments.
    reference_gradients: Callable[..., tuple[Exact | None, ...]] = lambda *_, **__: ()
    #: For an operator that works in place: what the arrays of its first argument become.
    reference_updates: Callable[..., Sequence[Exact]] | None = None
    #: How many of the first arguments have a gradient in a benchmark.
    differentiable: int = 1
    #: Whether the ``_grad`` companion takes the operator's arguments after ``grad_output``.
    gradient_reads_inputs: bool = True
    #: The arithmetic of the forward pass for each gradient as well, where that and not memory sets the limit.
    flops: Callable[..., int] | None = None
    #: Whether it takes other kernels with a bundle of the first release.
    has_older_way: bool = False
    #: Makes valid, realistic values for a workload's array, in any type. None leaves that argument out.
    sample: Callable[[Random, str, Mapping[str, Any]], Values | None] = typical
