"""`tune`. The tuner itself is imported when that is called."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tvmops.tuning.tasks import Outcome


def tune(
    operators: str | Callable[..., Any] | Sequence[str | Callable[..., Any]] = (),
    *,
    workloads: str | os.PathLike[str] | None = None,
    target: str = "llvm",
    dtypes: str | Sequence[str] = (),
    trials: int | None = None,
    time_limit: float | None = None,
    log: str | os.PathLike[str] | None = None,
    tracker: str | None = None,
    key: str | None = None,
    seed: int = 0,
    progress: bool = True,
) -> list[Outcome]:
    """Tune the kernels of a workload file, or else of the benchmarks. This is what ``tvmops tune`` does.

    The job ends when `log` holds `trials` for these kernels, or after `time_limit` seconds. By default it writes to the
    user's own log, which later calls read. Each result has `kernel`, `sizes`, `trials`, `adopted`, `knobs`, `seconds`
    and `default_seconds`.

    >>> sorted(result.kernel for result in tune("label_smooth", trials=0, progress=False))
    ['label_smooth.forward.general.float32', 'label_smooth.gradient.general.float32']
    """
    from tvmops.tuning import setup

    files = () if workloads is None else (Path(workloads).expanduser(),)
    log = None if log is None else Path(log).expanduser().absolute()
    wanted = setup.Wanted.checked(operators, dtypes, files, target, trials, seed)
    return setup.tune(wanted, time_limit, log, tracker, key, progress)
