"""tvmops and its peers, each set up to run one workload."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvmops.checks.suite import Benchmark, Suite, Values
from tvmops.nested import each, listed
from tvmops.tracing.functions import Operator

OURS = "tvmops"


class Contender(NamedTuple):
    """The forward pass alone, and a step: the result followed by the gradients."""

    forward: Callable[[], Any]
    step: Callable[[], tuple[Any, ...]]


class Problem(NamedTuple):
    """One workload's arguments, as NumPy arrays or as tensors on a device."""

    operator: Operator
    suite: Suite
    workload: Benchmark
    arguments: tuple[Any, ...]
    upstream: Any

    def converted(self, convert: Callable[[Any], Any]) -> list[Any]:
        """The arguments for one contender: its own copies, if the operator changes them."""
        return [
            each(convert, each(copy.deepcopy, one) if self.suite.reference_updates else one) for one in self.arguments
        ]


def as_numpy(value: Any) -> Values:
    """A contender's result, in float32."""
    if hasattr(value, "queue"):
        value = value.view(f"u{value.dtype.itemsize}").get().view(value.dtype)
    return np.asarray(value.detach().float().cpu() if hasattr(value, "detach") else value, np.float32)


def _numpy_peer(problem: Problem) -> Contender:
    formula = functools.partial(problem.suite.numpy_formula, *problem.converted(np.asarray), **problem.workload.options)

    def step() -> tuple[Any, ...]:
        result, backward = formula()
        return result, *backward(problem.upstream)

    return Contender(formula, step)


def on_arrays(problem: Problem, convert: Callable[[Values], Any] = np.asarray) -> dict[str, Contender]:
    """The operator and its ``_grad`` companion on converted arrays, against the formula in NumPy."""
    function, *companions = problem.operator.functions
    upstream, arguments = each(convert, problem.upstream), problem.converted(convert)
    forward = functools.partial(function, *arguments, **problem.workload.options)
    inputs = arguments if problem.suite.gradient_reads_inputs else ()

    def step() -> tuple[Any, ...]:
        result, gradients = (
            forward(),
            [gradient(upstream, *inputs, **problem.workload.options) for gradient in companions[:1]],
        )
        return result, *listed(gradients)[: problem.suite.differentiable]

    return {OURS: Contender(forward, step), "numpy": _numpy_peer(problem)}


def on_torch(problem: Problem, device: str = "cpu") -> dict[str, Contender]:
    """tvmops through autograd, against PyTorch eager and compiled, and OpenBLAS for a CPU's float32 products."""
    import torch

    from tvmops.torch import functional

    def tensor(values: Any) -> Any:
        if values is None or isinstance(values, torch.Tensor):
            return values
        if values.dtype.name == "bfloat16":
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16).to(device, copy=True)
        return torch.from_numpy(values).to(device, copy=True)

    def arguments() -> Sequence[Any]:
        tensors = problem.converted(tensor)
        return drop_in.arrange(torch, *tensors) if drop_in else tensors

    upstream, options, drop_in = each(tensor, problem.upstream), problem.workload.options, problem.workload.drop_in
    is_named = isinstance(upstream, dict)
    shared = None if problem.suite.reference_updates else arguments()

    def contender(function: Callable[..., Any]) -> Contender:
        plain = shared or arguments()
        leaves = [values.detach().requires_grad_() for values in plain[: problem.suite.differentiable]]
        tracked = [*leaves, *plain[len(leaves) :]]

        def step() -> tuple[Any, ...]:
            result = function(*tracked, **options)
            if is_named:
                return result, *torch.autograd.grad(listed(result), leaves, listed(upstream))
            return result, *(torch.autograd.grad(result, leaves, upstream) if leaves else ())

        return Contender(lambda: function(*plain, **options), step)

    def formula(*arguments: Any, **_: Any) -> Any:
        return problem.suite.torch_formula(torch, *arguments, **options)

    functions = {OURS: problem.operator.functions[0], "eager": formula}
    if drop_in:
        ours = drop_in.ours() if drop_in.ours else getattr(functional, drop_in.name)
        functions = {OURS: ours, "eager": drop_in.peer(torch)}
    if not drop_in or drop_in.is_compiled:
        torch.compiler.reset()
        functions["compile"] = torch.compile(functions["eager"], dynamic=False)
    contenders = {name: contender(function) for name, function in functions.items()}
    is_on_host = isinstance(listed(problem.upstream)[0], np.ndarray)
    has_blas = problem.suite.flops and problem.workload.dtype == "float32" and is_on_host
    return {**contenders, "numpy": _numpy_peer(problem)} if has_blas else contenders
