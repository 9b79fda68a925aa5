"""Time the drop-ins for mmdetection beside its own classes, eager and compiled, called as its heads call them.

python tools/bench_detection.py [NAME]...
"""

import os
import sys

import numpy as np

import detectors
from tvmops.bench import benchmark, timers
from tvmops.checks import detection
from tvmops.checks.sigmoid_losses import masks
from tvmops.checks.suite import Benchmark, DropIn
from tvmops.cli import bench


def case(name, shape, make, floor, goal, call, has_weight=True):
    """`call` takes the loss and the arrays, of which the last may be a weight for each row."""

    def arrays(random, shape):
        return *make(random, shape), *[random.uniform(0.5, 1, shape[0]).astype(np.float32)] * has_weight

    def of(losses):
        loss = getattr(losses, name)()
        return lambda *given: call(loss, *given, avg_factor=shape[0] / 100)

    def ours():
        from tvmops.torch import mmdet

        return of(mmdet)

    drop_in = DropIn(name, lambda _: of(detectors.mmdet_losses()), ours=ours)
    return Benchmark(name, shape, arrays, floor, goal, drop_in=drop_in)


def plainly(loss, *arrays, **options):
    return loss(*arrays, **options)


def with_a_pair(loss, logits, labels, quality, weight, **options):
    return loss(logits, (labels, quality), weight, **options)


#: After the operator whose benchmark it resembles.
CASES = [
    ("quality_focal_loss", case("QualityFocalLoss", (201_600, 80), detection.scored_classes, 3, 8, with_a_pair)),
    ("varifocal_loss", case("VarifocalLoss", (201_600, 80), detection.scores, 2.5, 5, plainly, has_weight=False)),
    ("box_iou_loss", case("GIoULoss", (512, 4), detection.boxes, 2, 4, plainly)),
    ("box_iou_loss", case("CIoULoss", (100_000, 4), detection.boxes, 2, 5, plainly)),
    ("dice_loss", case("DiceLoss", (400, 12_544), masks, 1.5, 3, plainly, has_weight=False)),
]


def measure(operator, workload, quick=False):
    timer = timers.for_target("llvm", with_torch=True)
    return benchmark.compare(benchmark.problem_of(operator, workload, quick), timer, quick)


if __name__ == "__main__":
    os.environ["THP_MEM_ALLOC_ENABLE"] = benchmark.ENVIRONMENT["THP_MEM_ALLOC_ENABLE"]
    results = [measure(*one) for one in CASES if one[1].name in (sys.argv[1:] or [one[1].name])]
    bench.show(results)
    sys.exit(any(result.ratio() < result.aims[0] for result in results))
