"""Users' operators that several test files call. Commands do not know them, so they join no list of built-in ones."""

import runpy
import types
from unittest import mock

import tvmops
from helpers import ROOT
from tvmops import lang
from tvmops.tracing.functions import OPERATORS

with mock.patch.dict(OPERATORS):
    examples = types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "more_operators.py")))
    huber = runpy.run_path(str(ROOT / "examples" / "own_operator.py"))["huber"]

    @tvmops.rowwise
    def rms_norm(x, w, *, eps=1e-6):
        return x * lang.rsqrt(lang.mean(x * x) + eps) * w

    @tvmops.elementwise
    def gated(gate, up):
        return gate * lang.sigmoid(gate) * up

    @gated.gradient
    def _(grad_output, gate, up):
        s = lang.sigmoid(gate)
        return grad_output * up * s * (1 + gate * (1 - s)), None

    KNOWN = {name: operator for name, operator in OPERATORS.items() if operator.is_users}


def register(operator):
    """Make commands and checks know one of these until the test ends, and give its name."""
    OPERATORS[operator.__name__] = KNOWN[operator.__name__]
    return operator.__name__
