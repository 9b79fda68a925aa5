"""What goes into a bundle: its architectures, its kernels and their knobs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tvmops import ops
from tvmops.arrays import copying
from tvmops.errors import BadValueError
from tvmops.formats import buckets
from tvmops.formats.buckets import Bucket
from tvmops.formats.spec import Form, KernelSpec
from tvmops.formats.workloads import Workload
from tvmops.lang.field import reachable
from tvmops.lang.graph import Map, Matmul, Reduce
from tvmops.runtime import host, tuned
from tvmops.system import System
from tvmops.tracing import replay

_DEFAULTS = {
    "x86-64": ("x86-64", "x86-64-v3", "x86-64-v4", "x86-64-v4-bf16"),
    "aarch64": ("aarch64", "aarch64-bf16"),
    "cuda": ("sm_75", "sm_80", "sm_90"),
    "opencl": ("group256", "group256-nofp64"),
}


def default_architectures(target: str, system: System) -> tuple[str, ...]:
    """Enough to run on any device of the target. For llvm, that is this machine's family if `system` runs on it."""
    own = host.architectures()[0]
    return _DEFAULTS[target if target != "llvm" else own if own in system.families else system.families[0]]


def _with_shared(forms: Iterable[Form], target: str) -> list[Form]:
    """Any call may meet an array that needs another layout or type."""
    return list(dict.fromkeys([*forms, *(form for entry in copying.ENTRIES for form in entry.forms(target))]))


def for_operators(operators: Sequence[str], types: Sequence[str], target: str) -> dict[Form, None]:
    """Every kernel that calls of these operators on these types can need. None stands for any size."""
    entries = [entry for name in operators for entry in ops.catalogue()[name].entries]
    for name in (name for name in operators if not ops.catalogue()[name].entries):
        raise BadValueError(f"{name} has an option without a default; name its calls with --workloads")
    forms = (f for entry in entries for f in entry.forms(target) if f.dtype in (*types, *entry.intermediate_types))
    return dict.fromkeys(_with_shared(forms, target))


def for_workloads(
    workloads: Sequence[Workload], operators: Sequence[str], types: Sequence[str], target: str
) -> dict[Form, list[dict[str, int]] | None]:
    """The kernels that the workloads of these operators and types launch, each with the sizes of its launches."""
    found: dict[Form, list[dict[str, int]]] = {}
    for workload in replay.select(workloads, operators, types, target):
        for form, sizes in replay.rehearse_every_way(workload, target):
            # C, and calls that need other gradients, take the variant that serves them all.
            for one in (form, form._replace(variant=form.entry.variants[-1]))[: 1 + form.entry.has_more_variants]:
                found.setdefault(one, []).append(dict(sizes))
    if not found:
        raise replay.none_selected(workloads, operators, types, target)
    return {form: found.get(form) for form in _with_shared(found, target)}


def _has_bfloat16_instructions(form: Form, arch: str) -> bool:
    """Whether its kernel for an architecture that has them would multiply or round with one."""
    from tvmops.compiler.tracing import trace

    steps = trace(KernelSpec(*form, "llvm", arch))[1] if form.dtype == "bfloat16" or form.entry.is_piece else ()
    stores = [store for step in steps if isinstance(step, Map | Reduce) for store in step.stores.values()]
    rounds = any(field.operation == "float32_to_bfloat16()" for field in reachable(stores))
    return rounds or any(isinstance(step, Matmul) and step.multiplies_bfloat16 for step in steps)


def specs(form: Form, sizes: list[dict[str, int]] | None, target: str, arch: str) -> list[tuple[Bucket, KernelSpec]]:
    """The kernels of `form`: one for each tuned bucket that holds one of `sizes`, and last the default."""
    is_indirect = form.entry.is_shared or form.dtype in form.entry.intermediate_types
    if arch.endswith("-nofp64") and form.dtype == "float64" and not is_indirect:
        return []
    if host.base(arch) != arch and not _has_bfloat16_instructions(form, arch):
        arch = host.base(arch)
    known = tuned.choices(form, target, arch, host.cpu_name(), tuned.declared_now, travels=True)
    return [
        (bucket, KernelSpec(*form, target, arch, knobs))
        for bucket, knobs in known
        if sizes is None or any(buckets.holds(bucket, launch) for launch in sizes)
    ]
