"""Which knobs a kernel gets: those of the user's logs, then of the shipped logs, then the template's defaults."""

from __future__ import annotations

import functools
import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tvmops.errors import BadValueError
from tvmops.formats import records
from tvmops.formats.buckets import Bucket
from tvmops.formats.records import Record
from tvmops.formats.spec import Form, KernelSpec, Knob, Knobs
from tvmops.runtime import host, jit, paths

SHIPPED = Path(__file__).parent.parent / "tuning_logs"


def fit(declared: Sequence[Knob], given: Mapping[str, int]) -> Knobs | None:
    """Those of `given` that differ from their defaults, or None if one of them is not on offer."""
    by_name = {knob.name: knob for knob in declared}
    if not all(name in by_name and value in by_name[name].choices for name, value in given.items()):
        return None
    return tuple(sorted((name, value) for name, value in given.items() if value != by_name[name].default))


def declared_now(spec: KernelSpec) -> tuple[Knob, ...]:
    """The knobs of a kernel, from the compiler."""
    from tvmops.compiler import tracing

    return tracing.knobs(spec)


def declared_from_json(rows: Iterable[Sequence[Any]]) -> tuple[Knob, ...]:
    """A kernel's knobs, from the lists that JSON has made of them."""
    return tuple(Knob(name, default, tuple(choices), is_width) for name, default, choices, is_width in rows)


def _declared(spec: KernelSpec) -> tuple[Knob, ...]:
    """The same through the cache, so that a warm process never imports the compiler."""
    stored = jit.fetch(
        f"{spec.name}.knobs", spec, lambda: json.dumps(declared_now(spec)).encode(), Path.read_bytes, ".json"
    )
    return declared_from_json(json.loads(stored))


def own_log() -> Path:
    """The user's own log. It is not in the cache's folder, so clearing that costs no tuning."""
    import platformdirs

    return platformdirs.user_data_path("tvmops", appauthor=False) / "tuning.jsonl"


def _listed() -> list[Path]:
    """A folder that cannot be listed stays as it is, so that reading it names the cause."""
    found = []
    for path in paths.several("TVMOPS_TUNING_LOGS", os.environ.get("TVMOPS_TUNING_LOGS", "")):
        try:
            found += sorted(file for file in path.iterdir() if file.name.endswith(".jsonl"))
        except OSError:
            found.append(path)
    return found


def require_listed(written: Path | None = None) -> None:
    """Raise if a log of ``TVMOPS_TUNING_LOGS`` cannot be read at all. The one that is to be `written` may be new."""
    try:
        with warnings.catch_warnings():
            # Whatever goes on to use the logs warns of their bad lines.
            warnings.simplefilter("ignore")
            records.read(path for path in _listed() if not (written and path.resolve() == written.resolve()))
    except BadValueError as error:
        raise BadValueError(f"TVMOPS_TUNING_LOGS: {error}") from None


def user_logs() -> list[Path]:
    """The user's own log if there is one, and those that ``TVMOPS_TUNING_LOGS`` lists."""
    own = own_log()
    return list(dict.fromkeys([*([own] if os.path.exists(own) else []), *_listed()]))  # noqa: PTH110


def shipped_logs() -> list[Path]:
    """The logs that come with tvmops."""
    return sorted(SHIPPED.glob("*.jsonl"))


def _adopted(logs: Iterable[Path]) -> list[Record]:
    found = []
    for path in logs:
        try:
            found += [record for record in records.read([path]) if record.outcome == "adopted"]
        except BadValueError as error:
            warnings.warn(f"tvmops goes on without a tuning log: {error}", RuntimeWarning, stacklevel=2)
    return found


@functools.cache
def _sources() -> tuple[list[Record], list[Record]]:
    return _adopted(user_logs()), _adopted(shipped_logs())


def forget() -> None:
    """Read the logs again when they are next needed."""
    _sources.cache_clear()


def _ranked(form: Form, target: str, arch: str, model: str, further: Iterable[Record], travels: bool) -> list[Record]:
    """The records that apply, the most trusted first."""

    def latest(source: Iterable[Record], any_model: bool) -> list[Record]:
        names = form.name, form.name.replace(f".{form.entry.step}.", f".{form.entry.tuned_as}.")
        wanted = ("adopted", target, set(form.entry.sizes))
        found = [r for r in source if r.kernel in names and (r.outcome, r.device.target, set(r.sizes)) == wanted]
        found = [r for r in found if host.base(r.device.arch) == host.base(arch)]
        return sorted((r for r in found if any_model or r.device.model == model), key=lambda r: r.time)[::-1]

    own, shipped = _sources()
    # An OpenCL architecture tells only a device's limits, and nothing of its kind.
    family = [] if target == "opencl" else latest(shipped, True)
    own = [*own, *further]
    return [*latest(own, False), *(latest(own, True) if travels else ()), *latest(shipped, False), *family]


def choices(
    form: Form,
    target: str,
    arch: str,
    model: str,
    declare: Callable[[KernelSpec], Sequence[Knob]] = _declared,
    further: Iterable[Record] = (),
    travels: bool = False,
) -> list[tuple[Bucket, Knobs]]:
    """The knobs of each tuned bucket, and last the defaults. Records that do not fit the template are passed over.

    Code that `travels` to an unknown device takes the user's records of other models too, after those of `model`.
    """
    chosen: dict[Bucket, Knobs] = {}
    if jit.has_tvm() and (ranked := _ranked(form, target, arch, model, further, travels)):
        declared = declare(KernelSpec(*form, target, arch))
        for record in ranked:
            if (knobs := fit(declared, record.knobs)) is not None:
                chosen.setdefault(record.bucket, knobs)
    return [*((bucket, knobs) for bucket, knobs in chosen.items() if knobs), ((), ())]
