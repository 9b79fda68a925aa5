"""`tune`. The tuner itself is imported when that is called."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tvmops import nested
from tvmops.arrays import validate
from tvmops.errors import BadValueError
from tvmops.system import BY_OPTION, OWN

if TYPE_CHECKING:
    from tvmops.tuning.tasks import Outcome

_File: TypeAlias = str | os.PathLike[str]


def _path(name: str, given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise validate.bad_type("tune", name, f"is {type(given).__name__} {given!r:.40}", "the name of a file")
    return Path(given).expanduser()


def tune(
    operators: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] = (),
    *,
    workloads: _File | Sequence[_File] | None = None,
    target: str = "llvm",
    dtype: str | Sequence[str] = (),
    dtypes: str | Sequence[str] = (),
    trials: int | None = None,
    time_limit: float | None = None,
    log: _File | None = None,
    tracker: str | None = None,
    key: str | None = None,
    seed: int = 0,
    export: _File | None = None,
    arch: str | None = None,
    system: str | None = None,
    progress: bool = True,
) -> list[Outcome]:
    """Tune the kernels of workload files, or else of the benchmarks. This is ``tvmops tune``, with its options.

    The job ends when `log` holds `trials` for these kernels, or after `time_limit` seconds. By default it writes to the
    user's own log, which later calls read. Each result has `kernel`, `sizes`, `trials`, `adopted`, `knobs`, `seconds`,
    `default_seconds`, and the `reason` if no candidate was adopted. `dtypes` is another name for `dtype`. With
    `export` and `arch` it only writes a batch file, for this `system` or another, and has no results.

    >>> sorted(result.kernel for result in tune("label_smooth", trials=0, progress=False))
    ['label_smooth.forward.general.float32', 'label_smooth.gradient.general.float32']
    """
    from tvmops.tuning import setup

    if dtype and dtypes:
        raise validate.bad_value("tune", "dtypes", "was given with dtype", "only one")
    if (export is None) != (arch is None):
        raise BadValueError("tune: export and arch go together")
    if system is not None and export is None:
        raise BadValueError("tune: system goes with export")
    if export is not None and (tracker or key or log or time_limit is not None):
        raise BadValueError("tune: export measures nothing, so it takes no tracker, key, log or time_limit")
    files = [_path("workloads", one) for one in nested.present(workloads)]
    wanted = setup.Wanted.checked(operators, dtype or dtypes, files, target, trials, seed)
    if export is not None:
        name = validate.choice("tune", "system", system or OWN.name.lower(), list(BY_OPTION))
        setup.export(wanted, str(arch), BY_OPTION[name], _path("export", export))
        return []
    return setup.tune(wanted, time_limit, None if log is None else _path("log", log).absolute(), tracker, key, progress)
