"""tvmops and its peers, each set up to run one workload."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tvmops.evaluation.suite import Suite, Values, each, listed
from tvmops.ops import Operator

OURS = "tvmops"


class Contender(NamedTuple):
    """The forward pass alone, and a step: the result followed by the gradients."""

    forward: Callable[[], Any]
    step: Callable[[], tuple[Any, ...]]


class Problem(NamedTuple):
    """One workload's arguments."""

    operator: Operator
    suite: Suite
    arguments: tuple[Any, ...]
    options: Mapping[str, Any]
    upstream: Values

    def converted(self, convert: Callable[[Values], Any]) -> list[Any]:
        """The arguments for one contender: its own copies, if the operator changes them."""
        return [each(convert, each(np.copy, one) if self.suite.reference_updates else one) for one in self.arguments]


def as_numpy(value: Any) -> Values:
    """A contender's result, in float32."""
    if hasattr(value, "queue"):
        value = value.view(f"u{value.dtype.itemsize}").get().view(value.dtype)
    return np.asarray(value.detach().float().cpu() if hasattr(value, "detach") else value, np.float32)


def _numpy_peer(problem: Problem) -> Contender:
    formula = functools.partial(problem.suite.numpy_formula, *problem.converted(np.asarray), **problem.options)

    def step() -> tuple[Any, ...]:
        result, backward = formula()
        return result, *backward(problem.upstream)

    return Contender(formula, step)


def on_arrays(problem: Problem, convert: Callable[[Values], Any] = np.asarray) -> dict[str, Contender]:
    """The operator and its ``_grad`` companion on converted arrays, against the formula in NumPy."""
    function, *companions = problem.operator.functions
    upstream, arguments = convert(problem.upstream), problem.converted(convert)
    forward = functools.partial(function, *arguments, **problem.options)
    inputs = arguments if problem.suite.gradient_reads_inputs else ()

    def step() -> tuple[Any, ...]:
        result, gradients = forward(), [gradient(upstream, *inputs, **problem.options) for gradient in companions[:1]]
        return result, *listed(gradients)[: problem.suite.differentiable]

    return {OURS: Contender(forward, step), "numpy": _numpy_peer(problem)}


def on_torch(problem: Problem, device: str = "cpu") -> dict[str, Contender]:
    """The operator through autograd, against PyTorch eager and compiled, and NumPy's BLAS for a CPU's products."""
    import torch

    def tensor(values: Values) -> Any:
        if values.dtype.name == "bfloat16":
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16).to(device, copy=True)
        return torch.from_numpy(values).to(device, copy=True)

    upstream, options = tensor(problem.upstream), problem.options
    shared = None if problem.suite.reference_updates else problem.converted(tensor)

    def contender(function: Callable[..., Any]) -> Contender:
        plain = shared or problem.converted(tensor)
        leaves = [values.detach().requires_grad_() for values in plain[: problem.suite.differentiable]]

        def step() -> tuple[Any, ...]:
            result = function(*leaves, *plain[len(leaves) :], **options)
            return result, *(torch.autograd.grad(result, leaves, upstream) if leaves else ())

        return Contender(lambda: function(*plain, **options), step)

    def formula(*arguments: Any, **_: Any) -> Any:
        return problem.suite.torch_formula(torch, *arguments, **options)

    torch.compiler.reset()
    functions = {
        OURS: problem.operator.functions[0],
        "eager": formula,
        "compile": torch.compile(formula, dynamic=False),
    }
    contenders = {name: contender(function) for name, function in functions.items()}
    return {**contenders, "numpy": _numpy_peer(problem)} if problem.suite.flops and device == "cpu" else contenders
