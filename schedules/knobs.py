"""The choices that a template leaves open."""

from __future__ import annotations

from collections.abc import Mapping

from tvmops.errors import BadValueError
from tvmops.formats.spec import Knob


def resolve(declared: tuple[Knob, ...], given: Mapping[str, int]) -> dict[str, int]:
    """A value for each declared knob: the one given, else its default."""
    values = {knob.name: given.get(knob.name, knob.default) for knob in declared}
    if unknown := sorted(set(given) - set(values)):
        raise BadValueError(f"there is no knob {unknown[0]!r}; expected one of {', '.join(values)}")
    for knob in declared:
        if values[knob.name] not in knob.choices:
            raise BadValueError(f"the knob {knob.name} is {values[knob.name]}; expected one of {knob.choices}")
    return values
