"""The calls that the budgets are checked on. Their tensors have a GPU's sizes, and no page of them is ever touched."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import bench_own_operators
from tvmops import ops
from tvmops.bench import data
from tvmops.checks import suites
from tvmops.checks.suite import CUDA_ROWS, Benchmark
from tvmops.nested import each, listed

#: The most launches of a reduced loss with its gradient, of clipping, and of the large head.
LOSS_LAUNCHES, CLIP_LAUNCHES, HEAD_LAUNCHES = 3, 4, 150


class Case(NamedTuple):
    """A benchmark case, with the budgets that only some have."""

    operator: str
    benchmark: Benchmark
    #: How many of its first arguments have a gradient.
    gradients: int
    rows: int = CUDA_ROWS
    most_launches: int | None = None
    #: Whether each product must fill a GPU.
    fills: bool = False

    @property
    def name(self) -> str:
        return f"{self.benchmark.name}, {self.benchmark.dtype}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows * self.benchmark.shape[0], *self.benchmark.shape[1:]

    def arguments(self, shape: tuple[int, ...]) -> list[Any]:
        """For the first one's shape."""

        def blank(like: Any) -> Any:
            return torch.empty(
                like.shape, dtype=getattr(torch, self.benchmark.dtype) if like.dtype is torch.float32 else like.dtype
            )

        made = [each(blank, one) for one in self.benchmark.make(data.OnDevice("meta").random, shape)]
        return [one.requires_grad_() if at < self.gradients else one for at, one in enumerate(made)]

    def forward(self, arguments: list[Any]) -> Callable[[], Any]:
        function = getattr(bench_own_operators, self.operator, None) or ops.catalogue()[self.operator].functions[0]
        options = self.benchmark.options
        return lambda: function(*arguments, **options)

    def step(self, arguments: list[Any]) -> None:
        """The forward pass and the backward one."""
        results = [one for one in listed(self.forward(arguments)()) if one.requires_grad]
        if results:
            torch.autograd.grad(results, arguments[: self.gradients], [torch.empty_like(one) for one in results])


def _of_operator(operator: str) -> Iterator[Case]:
    suite, is_head = suites.load(operator), operator.startswith("linear_")
    gradients = 0 if suite.reference_updates else suite.differentiable
    for benchmark in (one for one in suite.benchmarks if "cuda" in one.targets):
        is_reduced = benchmark.options.get("reduction", "none") != "none" and not is_head
        yield Case(operator, benchmark, gradients, most_launches=LOSS_LAUNCHES if is_reduced else None)


def every() -> list[Case]:
    """The benchmark's cases, those of four users' operators, and the two that only the budgets name."""
    found = [case for name, one in ops.catalogue().items() if not one.is_users for case in _of_operator(name)]
    for name, (benchmark, _, gradients) in bench_own_operators.CASES.items():
        found.append(Case(name, benchmark, gradients, most_launches=LOSS_LAUNCHES if benchmark.options else None))

    def arrays(random: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
        return ([random.random((shape[0] // (1 + number % 7),)) for number in range(300)],)

    def layer(random: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
        return random.random(shape), random.random((128_256, shape[1])), random.integers(0, 1, shape[0])

    clip, head = (suites.load(name).benchmarks[0] for name in ("clip_by_global_norm_", "linear_cross_entropy"))
    clip = dataclasses.replace(clip, name="clipping, 300 arrays", shape=(1_000_001,), make=arrays)
    head = dataclasses.replace(
        head, name="linear cross-entropy, 128256 classes", shape=(8192, 4096), make=layer, dtype="bfloat16"
    )
    return [
        *found,
        Case("clip_by_global_norm_", clip, 0, 1, CLIP_LAUNCHES),
        Case("linear_cross_entropy", head, 2, 1, HEAD_LAUNCHES, fills=True),
    ]
