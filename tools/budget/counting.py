"""Count what a case launches, and hold that to the budgets."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from budget import idle_gpu
from budget.cases import Case
from budget.machine_code import IN_FLIGHT, Code, Resources
from tvmops import dtypes
from tvmops.compiler import sass
from tvmops.formats.artifact import Artifact
from tvmops.formats.spec import SIMPLE, Form, KernelSpec
from tvmops.runtime import artifact, host, kernels, tuned
from tvmops.runtime.interpreter import Grid, Sizer

#: An H100 issues about 10 instructions in the time that it moves a byte, and has 132 multiprocessors.
MOST_PER_BYTE, MOST_REGISTERS, MULTIPROCESSORS = 8, 64, 132
_STREAMING, _PRODUCT = re.compile(r"tvmops_(lean_|map|reduce|sweep|piece)"), re.compile(r"tvmops_(small|large)_")

Call = tuple[Form, tuple[Any, ...]]


class Kernel(NamedTuple):
    """One that does a real share of a case's work."""

    name: str
    blocks: int
    resources: Resources
    occupancy: float
    #: For a streaming kernel, in its worst loop: the instructions a byte, aligned and not, and the bytes in flight.
    per_byte: tuple[float, float] | None = None
    in_flight: int = 0
    #: For a product.
    has_tensor_cores: bool = False


def calls_of(case: Case) -> list[Call]:
    """The entries that a step runs, each with its slots."""
    found: list[Call] = []
    arguments = case.arguments(case.shape)
    with (
        idle_gpu.driver(),
        idle_gpu.claimed_tensors(0, 0),
        kernels.intercepted(lambda form, _: lambda _stream, *slots: found.append((form, slots)) or 0),
    ):
        case.step(arguments)
    return found


@functools.cache
def _built(spec: KernelSpec) -> tuple[Artifact, Sizer, str]:
    built = artifact.fetch(spec)
    return built, Sizer(spec.entry, built.plan, lambda _: 2**31 - 1), sass.disassemble(built.binary)


@functools.cache
def _code(spec: KernelSpec, kernel: str) -> Code:
    return Code(_built(spec)[2], kernel)


def _measured(spec: KernelSpec, grid: Grid, classes: int) -> Kernel:
    launch = grid.launch
    code, resources = _code(spec, launch.kernel), Resources.of(_built(spec)[0].report, launch.kernel)
    name = f"{spec.entry.step} {launch.kernel.removeprefix('tvmops_').rpartition('_')[0]}"
    found = Kernel(name, grid.blocks, resources, resources.occupancy(spec.arch, launch.threads, launch.scratch))
    if _PRODUCT.match(launch.kernel):
        return found._replace(has_tensor_cores=code.has("HMMA"))
    # A row's label comes from memory once, however many of its elements look it up.
    trips = [(one, one.loaded + one.stored + one.looked_up / classes) for one in code.trips]
    per_byte = max(one.instructions / size for one, size in trips), max(one.unaligned / size for one, size in trips)
    return found._replace(per_byte=per_byte, in_flight=min(one.in_flight for one, _ in trips))


@functools.cache
def _spec(form: Form, arch: str, is_simple: bool) -> KernelSpec:
    spec = KernelSpec(*form, "cuda", arch)
    return replace(spec, knobs=((SIMPLE.name, 1),)) if is_simple and SIMPLE in tuned.declared_now(spec) else spec


def prepare(calls: Iterable[Call], arch: str) -> None:
    """Compile and disassemble the kernels of `calls` side by side, which `count` would do one by one."""
    with ThreadPoolExecutor(host.usable_cpus()) as pool:
        list(pool.map(_built, {_spec(form, arch, False) for form in {form for form, _ in calls}}))


def count(calls: list[Call], arch: str, is_simple: bool = False) -> tuple[int, list[Kernel]]:
    """The launches, and the kernels among them that are products, are lean, or have at least half the most threads."""
    launched = []
    for form, slots in calls:
        spec, sizes = _spec(form, arch, is_simple), dict(zip(form.entry.sizes, slots, strict=False))
        launched += [(spec, grid, sizes.get("classes", 2**31)) for grid in _built(spec)[1](slots)[2]]
    streaming = [one for one in launched if _STREAMING.match(one[1].launch.kernel)]
    most = max((grid.blocks * grid.launch.threads for _, grid, _ in streaming), default=0)
    chosen = [
        one for one in streaming if "lean" in one[1].launch.kernel or 2 * one[1].blocks * one[1].launch.threads >= most
    ]
    chosen += [one for one in launched if _PRODUCT.match(one[1].launch.kernel)]
    fewest: dict[Kernel, int] = {}
    for kernel in (_measured(*one) for one in dict.fromkeys(chosen)):
        key = kernel._replace(blocks=0)
        fewest[key] = min(fewest.get(key, kernel.blocks), kernel.blocks)
    return len(launched), [kernel._replace(blocks=blocks) for kernel, blocks in fewest.items()]


def faults(case: Case, launches: int, found: list[Kernel]) -> Iterator[str]:
    """Each budget that the case is beyond."""
    if case.most_launches and launches > case.most_launches:
        yield f"{launches} launches, of at most {case.most_launches}"
    for one in found:
        if one.resources.spills:
            yield f"{one.name}: {one.resources.spills} bytes of spills"
        if one.per_byte:
            if max(one.per_byte) > MOST_PER_BYTE:
                figures = "{:.1f} instructions a byte and {:.1f} unaligned".format(*one.per_byte)
                yield f"{one.name}: {figures}, of at most {MOST_PER_BYTE}"
            if one.resources.registers > MOST_REGISTERS:
                yield f"{one.name}: {one.resources.registers} registers, of at most {MOST_REGISTERS}"
            if one.in_flight < IN_FLIGHT:
                yield f"{one.name}: {one.in_flight} bytes in flight, of at least {IN_FLIGHT}"
        elif case.benchmark.dtype in dtypes.HALVES and not one.has_tensor_cores:
            yield f"{one.name}: not on tensor cores"
        elif case.fills and one.blocks < MULTIPROCESSORS:
            yield f"{one.name}: {one.blocks} blocks, of at least {MULTIPROCESSORS}"
