"""Refuse a step whose arrays have other axes than its template reads them by.

A template reads every array in the row-major order of the step's axes. An array with its axes in another order would
compile, and give other values than the tensor expression.
"""

from __future__ import annotations

from tvmops.errors import BadValueError
from tvmops.lang.field import reachable
from tvmops.lang.graph import Axes, Map, Pieces, Reduce, Step
from tvmops.schedules.fields import kind_of, name_of


def _names(axes: Axes) -> str:
    return f"({', '.join(axis.name for axis in axes)})"


def check(step: Step) -> None:
    """Raise unless each array that a `Map` or a `Reduce` reads has the axes that its template gives it."""
    step = step.step if isinstance(step, Pieces) else step
    if isinstance(step, Map):
        roots, allowed = [*step.stores.values(), *(total.inputs[0] for total in step.sums)], step.axes[:1]
    elif isinstance(step, Reduce):
        roots, allowed = list(step.stores.values()), step.axes[::2]
    else:
        return
    for field in reachable(roots, stop=lambda field: not field.axes or kind_of(field) == "cell"):
        if kind_of(field) in ("array", "operand") and field.axes not in ((), allowed, step.axes):
            raise BadValueError(
                f"a compute reads {name_of(field)} over {_names(field.axes)}; "
                f"expected {_names(step.axes)} or {_names(allowed)}, in the order of its step"
            )
        if kind_of(field) == "operand" and field.axes and len(step.axes) == 3:
            raise BadValueError(f"a compute reads the operand {name_of(field)} across rows; expected an array")
