"""Does the tuner's model help? Measure one space of knobs in full, and replay searches on those times.

The times are kept in build/search.jsonl, which is a tuning log; delete it to measure again. The curves go to
build/search.png. It fails unless the model comes near the best in half the trials that random search needs.
"""

import contextlib
import functools
import itertools
import statistics
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from tvmops.formats import records
from tvmops.formats.spec import KernelSpec
from tvmops.formats.workloads import Workload
from tvmops.runtime import tuned
from tvmops.tuning import tasks
from tvmops.tuning.builders import Builders
from tvmops.tuning.candidates import CompilingSource
from tvmops.tuning.measurers import LocalMeasurer
from tvmops.tuning.progress import Progress
from tvmops.tuning.search import Search
from tvmops.tuning.trials import TrialRunner

LOG, PLOT = Path("build/search.jsonl"), Path("build/search.png")
#: The knobs that vary. Each has the template's default among its choices, on every CPU.
SPACE = {
    "matmul_rows": (3, 4, 6, 8, 12),
    "matmul_vectors": (1, 2, 4),
    "matmul_unroll": (1, 4),
    "matmul_depth": (64, 256, 512),
    "matmul_panel_bytes": (512, 1024),
    "matmul_few_lines": (24, 48),
}
SHAPES = (40, 1024, 1000), (2000, 300, 20), (256, 512, 512), (1000, 48, 700)
SEEDS, NEAR, TIMING = range(20), 1.02, (15, 0.12)
#: The trials in a curve, those that are proposed together on two cores, and those of a usual job.
CURVE, BATCH, USUAL = 60, 4, 40


class _WithoutModel(Search):
    """It shows how much the search owes to staying near the best knobs so far."""

    def _model(self, history):
        return None


SEARCHES = {
    "random": functools.partial(Search, guided=False),
    "near the best, no model": _WithoutModel,
    "model": Search,
    "model, after the other shapes": Search,
}


def find_tasks():
    """One for each shape, with only the knobs of `SPACE` left open."""
    found = []
    for rows, depth, columns in SHAPES:
        arrays = {"x": f"float32[{rows}, {depth}]", "y": f"float32[{depth}, {columns}]"}
        found += tasks.find([Workload.from_fields({"call": "mul", **arrays, "gradient": False})], "llvm")
    return found


def measure():
    """Check and time every point at every shape, as a job's trials are."""
    with (
        contextlib.closing(Builders(portable=False)) as builders,
        contextlib.closing(LocalMeasurer("llvm")) as measurer,
    ):
        source, found, partial = CompilingSource(builders, measurer.identity, 0), find_tasks(), LOG.with_suffix(".part")
        partial.unlink(missing_ok=True)
        runner, declared = TrialRunner(source, measurer, partial, Progress(False)), source.declared(found[0].form)
        points = [tuned.fit(declared, dict(zip(SPACE, one, strict=True))) for one in itertools.product(*SPACE.values())]
        built = source.build([(found[0].form, knobs) for knobs in points])
        for task in found:
            task.declared, task.seconds = declared, 1
            for knobs, code in zip(points, built, strict=True):
                reply = measurer.answer(runner.request(task, task.uses[0], [code], TIMING))
                assert reply.outcome == "ok", (knobs, reply)
                runner.record(task, knobs, *reply)
    partial.rename(LOG)


def search(task, table, seed, trials, history=(), goal=0, kind=Search):
    """The records of a search's trials. It goes on beyond `trials` until one takes no longer than `goal`."""
    task.records = []
    searcher = kind(task, seed)
    while len(task.records) < trials or (goal and min(one.ratio for one in task.records) > goal):
        task.records += [table[knobs] for knobs in searcher.propose(BATCH, history)]
    return task.records


def replay():
    logged, found = records.read([LOG]), find_tasks()
    declared = tuned.declared_now(KernelSpec(*found[0].form, "llvm", logged[0].device.arch))
    narrowed = tuple(knob._replace(choices=SPACE.get(knob.name, (knob.default,))) for knob in declared)
    tables = {}
    for task in found:
        task.declared = narrowed
        tables[task] = {tuned.fit(declared, one.knobs): one for one in logged if one.sizes == task.sizes}
    usual = {(task, seed): search(task, tables[task], seed, USUAL) for task in found for seed in SEEDS}
    figure, shares = Figure(figsize=(3.6 * len(found), 3), layout="constrained"), {}
    for axes, task in zip(figure.subplots(1, len(found)), found, strict=True):
        # A job never tries the default, as it has that already. So here a search must find another that is as good.
        ratios = [one.ratio for knobs, one in tables[task].items() if knobs]
        best, medians = min(ratios), {}
        near = sum(ratio <= NEAR * best for ratio in ratios)
        print(f"{task.text()}: the best of {len(ratios)} takes {best:.3f} of the default; {near} are within 2% of it")
        for name, kind in SEARCHES.items():
            runs = []
            for seed in SEEDS:
                others = [one for one in found if one is not task and "other" in name]
                history = [record for one in others for record in usual[one, seed]]
                trials = search(task, tables[task], seed, CURVE, history, NEAR * best, kind)
                runs.append(np.minimum.accumulate([one.ratio / best for one in trials]))
            medians[name] = statistics.median(1 + int(np.argmax(run <= NEAR)) for run in runs)
            shares.setdefault(name, []).append(medians[name] / medians["random"])
            print(f"  {name}: {medians[name]:g} trials")
            axes.plot(range(1, CURVE + 1), np.median([run[:CURVE] for run in runs], axis=0), label=name)
        axes.axhline(NEAR, color="black", linewidth=0.8, linestyle=":")
        axes.set(title=tasks.sizes_text(task.sizes), xlabel="trials", ylim=(0.99, 1.3))
    figure.axes[0].set_ylabel("best so far / best of all")
    figure.axes[-1].legend(fontsize=8)
    figure.savefig(PLOT, dpi=90)
    means = {name: statistics.geometric_mean(own) for name, own in shares.items()}
    print("Share of random search's trials:", "; ".join(f"{name} {mean:.2f}" for name, mean in means.items()))
    return means["model"] <= 0.5


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    if not LOG.exists():
        measure()
    sys.exit(not replay())
