"""Time four operators that are formulas, with derived gradients, beside what a user of PyTorch would write.

python tools/bench_own_operators.py [NAME]...
"""

import dataclasses
import os
import sys

import numpy as np

import tvmops
from tvmops import lang
from tvmops.bench import benchmark, timers
from tvmops.checks.suite import Benchmark
from tvmops.cli import bench


@tvmops.elementwise(loss=True)
def powered_loss(x, z, *, gamma=1.5):
    p = 1 / (1 + lang.exp(-x))
    return abs(z - p) ** gamma * (lang.log(1 + lang.exp(x)) - z * x)


@tvmops.elementwise
def swiglu(gate, up):
    return gate * lang.sigmoid(gate) * up


@tvmops.rowwise
def rms_norm(x, w, *, eps=1e-6):
    return x * lang.rsqrt(lang.mean(x * x) + eps) * w


@tvmops.rowwise(loss=True)
def kl_divergence(student, teacher):
    log_s, log_t = student - lang.logsumexp(student), teacher - lang.logsumexp(teacher)
    return lang.sum(lang.exp(log_t) * (log_t - log_s))


def powered_peer(torch, x, z, reduction):
    entropy = torch.nn.functional.binary_cross_entropy_with_logits(x, z, reduction="none")
    return ((z - x.sigmoid()).abs() ** 1.5 * entropy).sum()


def kl_peer(torch, student, teacher, reduction):
    return torch.nn.functional.kl_div(
        student.log_softmax(-1), teacher.log_softmax(-1), reduction="batchmean", log_target=True
    )


def normal(random, shape):
    return random.standard_normal(shape, np.float32)


def pair(random, shape):
    return normal(random, shape), normal(random, shape)


#: For each operator: its case, its peer, and how many of its arrays get a gradient.
CASES = {
    "powered_loss": (
        Benchmark(
            "a loss with exp, log and a power",
            (20_000, 600),
            lambda random, shape: (normal(random, shape), random.random(shape, np.float32)),
            2,
            5,
            {"reduction": "sum"},
        ),
        powered_peer,
        1,
    ),
    "swiglu": (
        Benchmark("a gated activation", (4096, 3072), pair, 1.5, 3),
        lambda torch, gate, up: torch.nn.functional.silu(gate) * up,
        2,
    ),
    "rms_norm": (
        Benchmark(
            "RMS norm", (8192, 1024), lambda random, shape: (normal(random, shape), normal(random, shape[1:])), 1, 1.5
        ),
        lambda torch, x, w: torch.nn.functional.rms_norm(x, w.shape, w, 1e-6),
        2,
    ),
    "kl_divergence": (Benchmark("KL divergence", (512, 32_000), pair, 1.5, 3, {"reduction": "mean"}), kl_peer, 1),
}


def measure(name, quick=False):
    (case, peer, gradients), timer = CASES[name], timers.for_target("llvm", with_torch=True)
    problem = benchmark.problem_of(name, case, quick)
    suite = dataclasses.replace(problem.suite, torch_formula=peer, differentiable=gradients)
    return benchmark.compare(problem._replace(suite=suite), timer, quick)


if __name__ == "__main__":
    os.environ["THP_MEM_ALLOC_ENABLE"] = benchmark.ENVIRONMENT["THP_MEM_ALLOC_ENABLE"]
    results = [measure(name) for name in sys.argv[1:] or CASES]
    bench.show(results)
    sys.exit(any(result.ratio() < result.aims[0] for result in results))
