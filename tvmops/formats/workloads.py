"""Workload files: the calls that a program makes, with the type and shape of each array in place of its values."""

from __future__ import annotations

import json
import math
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tvmops import dtypes
from tvmops.errors import BadValueError
from tvmops.formats import jsonl

FORMAT = 1
#: The elements are those of one argument, which may be a list of arrays.
MOST_AXES, MOST_ELEMENTS, MOST_ARRAYS = 32, 1 << 36, 1 << 15
#: The keys of a line that are not arguments, so an argument of such a name is written with a _ after it.
OWN_KEYS = ("format", "call", "gradient", "calls")
_ARRAY = re.compile(r"(\w+)\s*\[([^\]]*)\]\s*(\.t)?")
_EXAMPLE = '"float32[64, 80]"'


class Shaped(NamedTuple):
    """An array without its values."""

    dtype: str
    shape: tuple[int, ...]
    #: Whether it is the transpose of a contiguous array.
    transposed: bool = False

    def text(self) -> str:
        stored = self.shape[::-1] if self.transposed else self.shape
        return f"{self.dtype}[{', '.join(map(str, stored))}]{'.T' * self.transposed}"


class Several(tuple[Shaped, ...]):
    """A list of arrays."""


class Named(dict[str, "Shaped | float"]):
    """A dict of arrays and numbers."""


class Word(str):
    """An option's text in lower case. A user's operator takes it as it was `written`."""

    written: str


def arrays_in(value: Any) -> tuple[Shaped, ...]:
    """The arrays that an argument stands for."""
    if isinstance(value, Named):
        return tuple(one for one in value.values() if isinstance(one, Shaped))
    return value if isinstance(value, Several) else (value,) if isinstance(value, Shaped) else ()


def _shaped(name: str, dtype: str, lengths: str, transposed: str | None) -> Shaped:
    if dtype not in dtypes.ALL:
        raise BadValueError(f"{name} has the type {dtype!r:.40}; expected one of {', '.join(dtypes.ALL)}")
    parts = [part.strip() for part in lengths.strip().removesuffix(",").split(",")] if lengths.strip() else []
    if len(parts) > MOST_AXES:
        raise BadValueError(f"{name} has {len(parts):,} axes; expected at most {MOST_AXES}")
    # A leading zero is refused, as it shows a thousands separator: [50,000] is not 50 by 0.
    if not all(re.fullmatch(r"0|[1-9](_?[0-9]){0,19}", part) for part in parts):
        raise BadValueError(f"{name} has the shape {lengths!r:.60}; expected plain whole numbers, as in {_EXAMPLE}")
    shape = tuple(map(int, parts))
    return Shaped(dtype, shape[::-1] if transposed else shape, bool(transposed))


def _from_text(name: str, given: str) -> Shaped | float | str:
    text = given.strip().lower()
    if match := _ARRAY.fullmatch(text):
        return _shaped(name, match[1], match[2], match[3])
    if re.fullmatch(r"[+-]?inf(inity)?|nan", text):
        return float(text)
    word = Word(text)
    word.written = given
    return word


def _from_list(name: str, given: list[Any]) -> tuple[int | str, ...] | Several:
    if len(given) > MOST_ARRAYS:
        raise BadValueError(f"{name} has {len(given):,} items; expected at most {MOST_ARRAYS:,}")
    if all(isinstance(item, int) for item in given):
        return tuple(given)
    items = [_from_text(name, item) for item in given if isinstance(item, str)]
    if len(words := tuple(str(item) for item in items if isinstance(item, Word) and item.isidentifier())) == len(given):
        return words
    if len(arrays := Several(item for item in items if isinstance(item, Shaped))) < len(given):
        raise BadValueError(f"{name} is {given!r:.40}; expected whole numbers, names, or arrays such as {_EXAMPLE}")
    return arrays


def _decoded(name: str, value: Any) -> Any:
    if not re.fullmatch(r"\w{1,64}", name):
        raise BadValueError(f"a key is {name!r:.40}; expected the name of an argument")
    if isinstance(value, dict):
        if name != "grad_output" or any(isinstance(item, dict | list) for item in value.values()):
            raise BadValueError(f"{name} is {value!r:.40}; expected a plain value, or an array such as {_EXAMPLE}")
        value = Named({key: _decoded(key, item) for key, item in value.items()})
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise BadValueError(f"{name} has {len(str(abs(value)))} digits; expected a number that fits float64")
    if isinstance(value, str):
        value = _from_text(name, value)
    elif isinstance(value, list):
        value = _from_list(name, value)
    # An empty array counts by its other axes, which a result may have.
    if sum(math.prod(max(length, 1) for length in array.shape) for array in arrays_in(value)) > MOST_ELEMENTS:
        raise BadValueError(f"{name} is too large; expected at most {MOST_ELEMENTS:,} elements")
    return value


def _encoded(value: Any) -> Any:
    if isinstance(value, Shaped):
        return value.text()
    if isinstance(value, Several):
        return [array.text() for array in value]
    if isinstance(value, Named):
        return {name: _encoded(item) for name, item in value.items()}
    if isinstance(value, Word):
        return value.written
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True)
class Workload:
    """One call of a public function."""

    function: str
    #: By name: a `Shaped` for each array, `Several` or `Named` for more of them, and the value of each option.
    arguments: dict[str, Any]
    #: Whether autograd runs its backward pass too. The companions have none.
    gradient: bool = True
    #: How often it runs for each run of the others, which weighs it in a tuning job.
    calls: float = 1
    #: For messages: its file and line.
    origin: str = field(default="", compare=False)

    def fields(self) -> dict[str, Any]:
        """The workload as JSON holds it."""
        arguments = {name + "_" * (name.lower() in OWN_KEYS): _encoded(value) for name, value in self.arguments.items()}
        calls = {} if self.calls == 1 else {"calls": self.calls}
        return {"call": self.function, **arguments, "gradient": self.gradient, **calls}

    def line(self) -> str:
        return json.dumps({"format": FORMAT, **self.fields()})

    def key(self) -> str:
        """What two workloads share if they are the same, however they were written."""
        return jsonl.canonical(self.fields())

    @staticmethod
    def from_fields(given: dict[str, Any], origin: str = "") -> Workload:
        """Undo `fields`. The errors leave out the place."""
        jsonl.check_format(given.get("format", FORMAT), FORMAT)
        function, gradient, calls = given.get("call"), given.get("gradient", True), given.get("calls", 1)
        if not isinstance(function, str):
            came = "missing" if function is None else f"{function!r:.40}"
            raise BadValueError(f'"call" is {came}; expected the name of a function, such as "p_norm"')
        if not isinstance(gradient, bool):
            raise BadValueError(f'"gradient" is {gradient!r:.40}; expected true or false')
        if type(calls) not in (int, float) or not 1e-18 <= calls <= 1e18:
            raise BadValueError(f'"calls" is {calls!r:.40}; expected a number above 0, from 1e-18 to 1e18')
        names = {f"{key}_": key for key in OWN_KEYS}
        arguments = {names.get(n, n): _decoded(n, value) for n, value in given.items() if n not in OWN_KEYS}
        return Workload(function.strip().lower(), arguments, gradient, calls, origin)


def read(path: Path) -> list[Workload]:
    """The distinct workloads of a file."""
    found: dict[str, Workload] = {}
    for place, text in jsonl.lines(path):
        try:
            workload = Workload.from_fields(jsonl.parse(text), place)
        except BadValueError as error:
            raise BadValueError(f"{place}: {error}") from None
        found.setdefault(workload.key(), workload)
    if not found:
        raise BadValueError(f"{path} holds no workload; expected a line for each call")
    return list(found.values())
