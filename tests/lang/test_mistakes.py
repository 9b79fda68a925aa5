"""A mistake in a formula is refused with the user's line and with what to write, and so is one that is too large."""

import inspect
import math

import numpy as np
import pytest
import torch

import tvmops
from helpers import ROOT, python
from own_operators import rms_norm
from tvmops import lang
from tvmops.lang import tracing, values
from tvmops.ops import decorators

OUTSIDE = np.ones(3)
MISTAKES = {
    "if": (lambda x: x if x > 0 else 0, "lang.where"),
    "and": (lambda x: (x > 0 and x < 1) * x, "& and |"),
    "chained": (lambda x: 0 < x < 1, "& and |"),
    "max": (lambda x: max(x, 0), "lang.maximum"),
    "math": (lambda x: math.exp(x), "lang.exp"),
    "numpy": (lambda x: np.exp(x), "write lang.exp"),
    "numpy's where": (lambda x: np.where(x > 0, x, 0), "write lang.where"),
    "torch": (lambda x: torch.sigmoid(x), "write lang.sigmoid"),
    "torch's relu": (lambda x: torch.nn.functional.relu(x), "lang.maximum"),
    "method": (lambda x: x.exp(), "write lang.exp"),
    "unknown function": (lambda x: lang.abs(x), "write abs"),
    "slice": (lambda x: x[1:], "x.k. for one column"),
    "index": (lambda x: x[lang.sum(x)], "lang.take"),
    "loop": (lambda x: sum(x), "lang.sum"),
    "len": (lambda x: x / len(x), "lang.sum.1."),
    "range": (lambda x, *, n=3: [x for _ in range(n)][0], "only known at run time"),  # noqa: RUF015
    "matmul": (lambda x: x @ x, "lang.sum.x . y."),
    "remainder": (lambda x: x % 2, "pass it as an array"),
    "array": (lambda x: x * OUTSIDE, "as an argument"),
    "tensor": (lambda x: x * torch.ones(3), "as an argument"),
    "operator": (lambda x: rms_norm(x, x), "plain Python helpers"),
    "inverted bool": (lambda x, *, flag=True: lang.where(~flag, x, 0), "write not"),
    "twice reduced": (lambda x: lang.sum(lang.max(x)), "one value for each row"),
    "labels": (lambda x, labels: lang.take(x, labels), "lang.PerRow"),
    "nothing": (lambda x: None, "returns nothing"),
    "pair": (lambda x: (x, x), "returns a tuple"),
    "keyword": (lambda x, *, reduction="sum": x, "choose another name"),
    "target": (lambda x, *, target=1: x, "choose another name"),
    "out": (lambda out: out, "choose another name"),
    "star": (lambda *arrays: arrays[0], "name each array"),
    "no array": (lambda *, a=1: a, "0 arrays"),
    "positional option": (lambda x, kind="soft": x, "put . before"),
    "tuple option": (lambda x, *, axes=(0, 1): x, "expected a number, str"),
}


@pytest.mark.parametrize(("formula", "advice"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_names_its_line_and_its_remedy(formula, advice):
    with pytest.raises(tvmops.Error, match=advice) as raised:
        tvmops.rowwise(formula)
    assert f'File "{__file__}", line {formula.__code__.co_firstlineno}:' in str(raised.value)


def test_the_line_is_that_of_the_helper_or_of_the_return():
    def helper(x):
        y = x * 2
        return math.sqrt(y)

    def wrong_return(x):
        y = x * 2
        return [y]

    for formula, culprit in ((lambda x: helper(x) + 1, helper), (wrong_return, wrong_return)):
        with pytest.raises(tvmops.Error, match=f"line {culprit.__code__.co_firstlineno + 2}: .*\n +return"):
            tvmops.elementwise(formula)


def test_an_elementwise_formula_has_no_row():
    for formula in (lambda x: x - lang.mean(x), lambda x: x[0], lambda x: lang.column()):
        with pytest.raises(tvmops.Error, match=r"declare it with tvmops\.rowwise"):
            tvmops.elementwise(formula)


def test_a_reduction_takes_no_axis():
    with pytest.raises(tvmops.Error, match="it takes no axis"):
        tvmops.rowwise(lambda x, *, name=1, function=2: lang.sum(x, axis=-1))([1.0])


def test_python_s_own_errors_wait_for_the_call():
    @tvmops.elementwise
    def late(x, *, kind="known"):
        if kind != "known":
            raise ValueError("no such kind")
        return defined_later(x)

    with pytest.raises(NameError, match=r"late: File .*defined_later"):
        late([1.0])
    with pytest.raises(tvmops.Error, match="ValueError: no such kind"):
        late([1.0], kind="other")

    def defined_later(x):
        return x

    with tvmops.runtime.kernels.intercepted(lambda *_: lambda *_: 0):
        assert late([1.0]).shape == (1,)


@pytest.mark.parametrize(
    ("gradient", "advice"),
    [
        (lambda g, x, w: (g, g), r"write \(grad_output, x, w, \*, eps\)"),
        (lambda g, x, w, *, eps: g, "1 value; return a value or None for each of the 2 arrays"),
        (lambda g, x, w, *, eps: (None, None), "no gradient"),
        (lambda g, x, w, *, eps: (g, g * x), "return its lang.sum"),
        (lambda g, x, w, *, eps: (np.tanh(g), None), "lang.tanh"),
    ],
)
def test_a_mistake_in_a_manual_gradient(gradient, advice):
    @tvmops.rowwise
    def scaled(x, w: lang.PerRow, *, eps=0.0):
        return x * w + eps

    with pytest.raises(tvmops.Error, match=f"line {gradient.__code__.co_firstlineno}: .*{advice}"):
        scaled.gradient(gradient)


def test_a_formula_past_a_limit_is_refused_as_it_gets_there():
    steps = []

    def endless(x):
        while not steps.append(1):
            x = x + 1

    def chain(x):
        for _ in range(tracing.MOST_IN_A_CHAIN + 1):
            x = x - lang.mean(x)
        return x

    for formula, text in (
        (endless, "operations"),
        (chain, "in a chain"),
        (lambda x: sum(x[k] for k in range(33)), "columns"),
    ):
        with pytest.raises(tvmops.Error, match=f"over [0-9]+ .*{text}"):
            tvmops.rowwise(formula)
    assert len(steps) == values.MOST_OPERATIONS + 1


def test_the_manual_states_the_limits():
    rows = (ROOT / "docs/own-operators.md").read_text().split("| Limit |")[1].splitlines()[2:7]
    limits = (
        values.MOST_OPERATIONS,
        tracing.MOST_REDUCTIONS,
        tracing.MOST_IN_A_CHAIN,
        decorators.MOST_ARRAYS,
        decorators.MOST_OPTIONS,
    )
    assert tuple(int(row.split("|")[2]) for row in rows) == limits


def nested_choices(count):
    def formula(x):
        for step in range(count):
            x = lang.where((x > step) | (x < -step), lang.log(x), x * 0.5) + x
        return x

    return formula


def test_a_kernel_grows_in_proportion_to_its_formula():
    from tvmops.compiler import llvm
    from tvmops.formats.spec import KernelSpec

    def size(count):
        tvmops.elementwise(nested_choices(count))
        gradient = tvmops.ops.catalogue()["formula"].entries[1]
        functions, _ = llvm.schedule(KernelSpec(gradient, "float32", "float32", "1", "llvm", "x86-64-v3"))
        return max(len(function.script()) for function in functions.values())

    assert size(12) < 2.2 * size(6)


def test_the_hash_of_a_formula_is_a_stored_format():
    def digest(operator):
        return tvmops.ops.catalogue()[operator.__name__].entries[0].formula

    def formula(x, w, labels: lang.PerRow, *, eps=0.5, kind="a"):
        y = lang.where((x > 0) & ~(w <= eps), x**2 / lang.exp(w), -abs(x)) + lang.column()
        return lang.logsumexp(y) - lang.take(y, labels) * x[-1]

    assert digest(tvmops.rowwise(formula)) == "formula 1 70df894667a907e53960a5e87d123ef1 {}"


def test_defining_needs_neither_tvm_nor_source():
    program = """
        import sys, tvmops
        exec("@tvmops.elementwise\\ndef twice(x): return 2 * x")
        assert "tvm" not in sys.modules and twice.grad
    """
    python(program)
    assert str(inspect.signature(rms_norm.grad)).startswith(
        "(grad_output: 'Any', x: 'Any', w: 'Any', *, eps: 'float' = 1e-06, needs"
    )
