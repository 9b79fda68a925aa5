"""Choose the next candidates: those that a model of the logged times expects most of, and a few at random."""

from __future__ import annotations

import importlib.util
import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tvmops import dtypes
from tvmops.errors import SetupError
from tvmops.formats.records import TRIALS, Record
from tvmops.formats.spec import SIMPLE, Knob, Knobs
from tvmops.runtime import tuned
from tvmops.tuning.tasks import Task

#: The records that a model needs, the most that it reads, and the candidates that it ranks.
_FEWEST_RECORDS, _MOST_RECORDS, _POOL = 6, 3000, 400
#: After so many draws that were known already, a space counts as used up.
_MISSES = 600
#: One candidate in this many ignores the model, so that the model's blind spots get measured.
_EXPLORE = 6
#: The model learns the logarithm of a time's share of the default's. It need not tell slow from very slow.
_WORST = math.log(2)
_SETTINGS = {"max_depth": 4, "eta": 0.15, "min_child_weight": 1, "subsample": 0.8, "nthread": 1, "verbosity": 0}


def require() -> None:
    """Raise unless XGBoost is installed."""
    if not importlib.util.find_spec("xgboost"):
        raise SetupError("tuning needs XGBoost: install tvmops with its extra, tvmops[tune]")


def space(task: Task) -> list[Knob]:
    """The knobs that can make a difference to `task`, each with the choices that can. `SIMPLE` is tried apart."""
    width = list(task.sizes.values())[1:2]
    narrowed = (
        knob._replace(choices=tuple({knob.default, *(set(width) & set(knob.choices))})) if knob.is_width else knob
        for knob in task.declared
    )
    return [knob for knob in narrowed if len(knob.choices) > 1 and knob != SIMPLE]


def _features(task: Task, kernel: str, sizes: Mapping[str, int], knobs: Mapping[str, int]) -> list[float]:
    entry, variant, dtype = ["", "", *kernel.rsplit(".", 2)][-3:]
    lengths = [*sizes.values(), 1, 1, 1][:3]
    return [
        *(knobs.get(knob.name, knob.default) for knob in task.declared),
        *(math.log2(1 + size) for size in (*lengths, math.prod(sizes.values()))),
        dtypes.ITEMSIZE.get(dtype, 0),
        *(zlib.crc32(name.encode()) % 1000 for name in (entry, variant)),
    ]


class Search:
    """The search of one task. Without `guided` it draws every candidate at random."""

    def __init__(self, task: Task, seed: int, guided: bool = True) -> None:
        self._task, self._space, self._guided = task, space(task), guided
        self._random = np.random.default_rng([seed, zlib.crc32(task.text().encode()), len(task.records)])
        self._proposed, self._has_proposed_simple = 0, False

    def _changed(self, start: Knobs, count: int) -> Knobs:
        """`start` with `count` knobs drawn anew."""
        knobs = dict(start)
        for number in self._random.permutation(len(self._space))[:count]:
            knob = self._space[number]
            knobs[knob.name] = knob.choices[self._random.integers(len(knob.choices))]
        return tuned.fit(self._task.declared, knobs) or ()

    def _drawn(self, count: int, avoid: Collection[Knobs], starts: Sequence[Knobs]) -> list[Knobs]:
        """New candidates, each a few changes from one of `starts`, or from anywhere if there are none."""
        found: dict[Knobs, None] = {}
        attempts = 0
        while len(found) < count and (misses := attempts - len(found)) < _MISSES:
            if starts and misses < _MISSES // 2:
                knobs = self._changed(starts[int(self._random.integers(len(starts)))], 1 + self._random.geometric(0.5))
            else:
                knobs = self._changed((), len(self._space))
            if knobs and knobs not in avoid:
                found[knobs] = None
            attempts += 1
        return list(found)

    def _model(self, history: Sequence[Record]) -> Any:
        """Trained on the task's own trials and, with less weight, on those of other kernels of its templates."""
        task, names = self._task, {knob.name for knob in self._task.declared}
        # A record may be older than some knobs, and a kernel may lack some that its template gives to others.
        related = (r for r in history if r.outcome in TRIALS and 2 * len(r.knobs.keys() & names) > len(names))
        others = [r for r in related if not task.owns(r, r.device)]
        own, others = task.trials[-_MOST_RECORDS:], others[-_MOST_RECORDS:]
        if len(own) + len(others) < _FEWEST_RECORDS:
            return None
        import xgboost

        rows = [_features(task, record.kernel, record.sizes, record.knobs) for record in (*own, *others)]
        labels = [min(math.log(record.ratio), _WORST) for record in (*own, *others)]
        weights = [1.0] * len(own) + [min(0.5, 30 / max(len(others), 1))] * len(others)
        # The default takes its own time, by definition.
        rows, labels, weights = [*rows, _features(task, task.form.name, task.sizes, {})], [*labels, 0], [*weights, 2]
        data = xgboost.DMatrix(np.array(rows), np.array(labels), weight=np.array(weights), nthread=1)
        return xgboost.train({**_SETTINGS, "seed": int(self._random.integers(2**31))}, data, 50)

    def propose(self, count: int, history: Sequence[Record]) -> list[Knobs]:
        """Up to `count` candidates that the task has not tried. On a GPU, the first is the simple kernel."""
        task = self._task
        tried = {k: r.ratio for r in task.trials if (k := tuned.fit(task.declared, r.knobs)) is not None}
        avoid, simple = set(tried), ((SIMPLE.name, 1),)
        if count and SIMPLE in task.declared and simple not in avoid and not self._has_proposed_simple:
            self._has_proposed_simple = True
            return [simple, *self.propose(count - 1, history)]
        if not self._guided:
            return self._drawn(count, avoid, ())
        turns, self._proposed = range(self._proposed, self._proposed + count), self._proposed + count
        best = sorted({**tried, (): 1.0}.items(), key=lambda item: item[1])
        starts, wanted = [knobs for knobs, _ in best[:3]], sum(1 for turn in turns if (turn + 1) % _EXPLORE)
        if (model := self._model(history)) is None:
            chosen = self._drawn(wanted, avoid, starts)
        else:
            pool = self._drawn(_POOL, avoid, starts)
            pool += self._drawn(_POOL // 2, {*avoid, *pool}, ())
            rows = np.array([_features(task, task.form.name, task.sizes, dict(knobs)) for knobs in pool])
            # A little noise keeps a batch from filling with candidates that the model cannot tell apart.
            scores = model.inplace_predict(rows) + self._random.normal(0, 0.005, len(pool)) if pool else []
            chosen = [pool[number] for number in np.argsort(scores)[:wanted]]
        return chosen + self._drawn(count - len(chosen), {*avoid, *chosen}, ())
