"""A formula as the PyTorch operations that a user would write for it, for a benchmark to compare with."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvmops.lang.formula import Formula
from tvmops.lang.values import Extent, ordered

_OPERATORS: dict[str, Any] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "**": operator.pow},
    **{"<": operator.lt, "<=": operator.le, "==": operator.eq, "negative": operator.neg},
}
_NAMES = {"and": "logical_and", "or": "logical_or", "not": "logical_not", "max": "amax", "stop_gradient": "detach"}


def _applied(torch: Any, operation: str, constant: Any, given: list[Any], like: Any) -> Any:
    if operation in _OPERATORS:
        return _OPERATORS[operation](*given)
    given = [one if isinstance(one, torch.Tensor) else torch.tensor(one, device=like.device) for one in given]
    function = getattr(
        torch.nn.functional if operation == "softplus" else torch, _NAMES.get(operation, operation), None
    )
    if operation not in ("sum", "mean", "max", "logsumexp", "take", "pick"):
        return function(*given)  # type: ignore[misc]
    row = given[0] if given[0].dim() else given[0].expand(like.shape[-1])
    if operation == "take":
        return row.expand(*given[1].shape[:-1], -1).gather(-1, given[1].long())
    return row[..., constant, None] if operation == "pick" else function(row, -1, keepdim=True)  # type: ignore[misc]


def in_torch(formula: Formula) -> Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]:
    """A function of the ``torch`` module, the arrays and the options. ``torch.compile`` can trace it."""
    values = ordered([formula.written])
    numbers = {value.key: number for number, value in enumerate(values)}
    steps = [
        (v.operation, v.constant, v.extent is Extent.PER_ROW, [numbers[a.key] for a in v.arguments]) for v in values
    ]
    row, is_per_row = next(iter(formula.whole_rows), 0), formula.extent is Extent.PER_ROW

    def run(torch: Any, arrays: Sequence[Any], options: Mapping[str, Any]) -> Any:
        found: list[Any] = []
        for operation, constant, by_row, arguments in steps:
            if operation == "array":
                found.append(arrays[constant][..., None] if by_row else arrays[constant])
            elif operation == "column":
                found.append(torch.arange(arrays[row].shape[-1], device=arrays[row].device))
            elif not arguments:
                found.append(options[constant] if operation == "number" else constant)
            else:
                found.append(_applied(torch, operation, constant, [found[number] for number in arguments], arrays[row]))
        return found[-1][..., 0] if is_per_row else found[-1]

    return run
