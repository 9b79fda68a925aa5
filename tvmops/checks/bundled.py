"""Check just the kernels that a bundle holds: those of each architecture, and of each tuned bucket."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tvmops import dtypes, ops
from tvmops.arrays import copying, device
from tvmops.checks import accuracy
from tvmops.checks.accuracy import Deviation, LeftOut, Report
from tvmops.checks.suite import Exact, real, stored
from tvmops.errors import BadValueError
from tvmops.formats.spec import Form
from tvmops.ops.families.formula_kernels import symbol
from tvmops.runtime import bundles, kernels, older_bundles, places
from tvmops.runtime.bundles import Bundle
from tvmops.tracing import replay

#: The operator of the kernels that all others share.
_LAYOUT = "layout"
_loaded = functools.cache(bundles.load)


class Run(NamedTuple):
    """All cases of an operator in one type, on one architecture's code.

    Any knobs are right for any shape, so each kernel runs the code of its bucket number `turn`, or else of its last.
    """

    operator: str
    dtype: str
    arch: str
    turn: int

    def text(self) -> str:
        return f"{self.operator} {self.dtype} {self.arch}" + f", turn {self.turn + 1}" * (self.turn > 0)


def _name(kernel: str, arch: str, number: int, count: int) -> str:
    return f"{kernel} for {arch}" + f", tuned bucket {number + 1}" * (number < count - 1)


def _gradient_variants(bundle: Bundle, operator: str, arch: str) -> list[str]:
    """A formula has a kernel for each choice of gradients, and a workload may have brought in any of them."""
    if operator == _LAYOUT or not ops.catalogue()[operator].definition:
        return []
    names = (name.split(".") for name in bundle.manifest.kernels[arch])
    return sorted({parts[2] for parts in names if parts[0] == symbol(operator) and set(parts[2]) <= set("01")})


def _turns(bundle: Bundle, operator: str, dtype: str, arch: str) -> int:
    """How many runs reach all the code that calls of the operator in that type may take."""
    entries = copying.ENTRIES if operator == _LAYOUT else ops.catalogue()[operator].entries
    forms = [form for entry in entries for form in entry.forms(bundle.manifest.target)]
    variants = _gradient_variants(bundle, operator, arch)
    forms += [form._replace(variant=one) for form in forms if form.entry.has_more_variants for one in variants]
    counts = {form: len(bundle.choices(form, arch)) for form in forms}
    if not any(count for form, count in counts.items() if form.dtype == dtype):
        return 0
    return max(count for form, count in counts.items() if form.dtype in (dtype, *form.entry.intermediate_types))


def plan(
    bundle: Bundle, archs: Sequence[str], operators: Sequence[str], types: Sequence[str]
) -> tuple[list[str], list[Run]]:
    """The bundle's kernels of these architectures, operators and types, and the runs that are to reach them."""
    for name, operator in ops.catalogue().items():
        for entry, signature in bundle.manifest.entries.items() if operator.is_users else ():
            if entry.startswith(f"{symbol(name)}.") and signature.endswith("}"):
                operator.definition.choose(signature[signature.index("{") :])
    held = {arch: bundle.manifest.kernels[arch] for arch in archs if arch in bundle.manifest.kernels}
    # A kernel that this release does not know is not left out, so that it is reported.
    left_out = {*map(symbol, ops.catalogue()), *dtypes.FLOATS} - {*map(symbol, operators), *types}
    required = [
        _name(name, arch, number, len(choices))
        for arch, named in held.items()
        for name, choices in sorted(named.items())
        if left_out.isdisjoint((name.partition(".")[0], name.rpartition(".")[2].removesuffix("-wide")))
        for number in range(len(choices))
    ]
    if all(name.startswith(f"{_LAYOUT}.") for name in required):
        names = sorted({name for named in held.values() for name in named if not name.startswith(f"{_LAYOUT}.")})
        holds = dict.fromkeys(f"{name.partition('.')[0]} in {name.rpartition('.')[2]}" for name in names)
        raise BadValueError(f"{bundle.folder} has no kernel of these operators and types; it has {', '.join(holds)}")
    return required, [
        Run(operator, dtype, arch, turn)
        for arch in held
        for operator in (*operators, _LAYOUT)
        for dtype in types
        for turn in range(_turns(bundle, operator, dtype, arch))
    ]


def _layout_error(form: Form, place: places.Place, random: np.random.Generator) -> Deviation:
    """A copy transposes an array, and a conversion gives it another type. Whole numbers below 256 fit every type."""
    kernel, is_copy = place.kernel(*form), form.entry is copying.COPY
    values = stored(random.integers(1, 256, (37, 53)), form.variant if is_copy else "int32")
    values = values.T if is_copy else values
    source = replay.put(place, values)
    result = device.scratch(place, source.shape, form.variant if is_copy else form.dtype)
    if is_copy:
        copying.run(kernel, source, result)
    else:
        kernel(source.size, *source.operand(source.shape), result.contiguous())
    return accuracy.deviation(real(replay.get(result)), Exact(real(values), real(values)), "float64")


def _verify_layout(dtype: str, seed: int, target: str) -> Report:
    """The cases of an operator need only some of the shared kernels, so each is run by itself."""
    place, random, errors = places.for_host_arrays(target), np.random.default_rng(seed), {}
    for form in (form for entry in copying.ENTRIES for form in entry.forms(target) if form.dtype == dtype):
        with contextlib.suppress(LeftOut):
            errors[form] = _layout_error(form, place, random)
    worst = accuracy.worst_of((form.entry.name, error) for form, error in errors.items())
    return Report(_LAYOUT, dtype, len(errors), [], {form.name for form in errors}, worst)


def verify(folder: Path, run: Run, seed: int) -> Report:
    """Make one run. Calls that need a kernel which the bundle lacks are passed over."""
    bundle, names = _loaded(folder), {}

    @functools.cache
    def supply(asked: Form, runner: kernels.Device) -> Any:
        for form in (asked, asked._replace(variant=asked.entry.stand_in(asked.variant))):
            if choices := bundle.choices(form, run.arch):
                number = min(run.turn, len(choices) - 1)
                names[asked.name] = _name(form.name, run.arch, number, len(choices))
                return runner.adopt(form.entry, choices[number][1])
        if run.operator != _LAYOUT and older_bundles.is_optional(asked, runner):
            return None
        raise LeftOut

    with kernels.intercepted(supply):
        if run.operator == _LAYOUT:
            report = _verify_layout(run.dtype, seed, bundle.manifest.target)
        else:
            needs = [tuple(map("1".__eq__, one)) for one in _gradient_variants(bundle, run.operator, run.arch)]
            report = accuracy.verify(run.operator, run.dtype, seed, bundle.manifest.target, needs)
    return report._replace(required=[], reached={names[name] for name in report.reached})
