"""``tvmops bench``: its cases, its method, and how it outlives a failure."""

import json
import os

import click
import numpy as np
import pytest
import torch

from emulator.small import shrunk
from helpers import command
from tvmops import nested, ops
from tvmops.bench import benchmark, contenders, data, drop_ins, limits, steal, timers
from tvmops.bench.benchmark import Result, Timing
from tvmops.checks import suites
from tvmops.cli import common
from tvmops.torch import functional

DROP_INS = {f"{one.name} {one.shape}": (name, one) for name, listed in drop_ins.BENCHMARKS.items() for one in listed}


@pytest.fixture(autouse=True)
def without_compiling(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


@pytest.fixture
def measured(monkeypatch):
    """Gives `benchmark.measure` of a shrunk case, on a machine whose rates and timings are made up."""
    threads, workloads = torch.get_num_threads(), benchmark.workloads
    monkeypatch.setattr(benchmark, "workloads", lambda operator: [*map(shrunk, workloads(operator))])
    monkeypatch.setattr(benchmark, "settle", lambda: None)
    monkeypatch.setattr(timers.Timer, "memory", lambda *_: 0)

    def measure(operator, text, seconds=1e-5, bytes_rate=1e12, flops_rate=1e12, **fields):
        monkeypatch.setattr(limits, "bytes_per_second", lambda _: bytes_rate)
        monkeypatch.setattr(limits, "flops_per_second", lambda _: flops_rate)
        monkeypatch.setattr(timers.Timer, "burst", lambda _, call, __: (call(), seconds)[1])
        number = next(
            number
            for number, one in enumerate(workloads(operator))
            if text in one.name and all(getattr(one, name) == value for name, value in fields.items())
        )
        return benchmark.measure(operator, number, "llvm", True, False)

    yield measure
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", DROP_INS)
def test_a_drop_in_case_calls_the_drop_in_and_agrees_with_its_peers(name, monkeypatch):
    operator, workload = DROP_INS[name]
    calls, real = [], getattr(functional, workload.drop_in.name)
    monkeypatch.setattr(functional, real.__name__, lambda *given, **rest: calls.append(given) or real(*given, **rest))
    field = contenders.on_torch(benchmark.problem_of(operator, shrunk(workload), quick=False))
    benchmark._check_agreement(workload, field)
    ((first, *_),) = calls
    tensors = [one.grad for one in first] if isinstance(first, list) else [first]
    has_layout = any(word in name for word in ("channels-last", "interleaved", "transposed"))
    assert {one.is_contiguous() for one in tensors} == {not has_layout}
    assert "eager" in field
    assert not benchmark.applies(workload, "llvm", with_torch=False)


def test_the_peer_gathers_the_labels_that_count(monkeypatch):
    ((workload,), shapes), entropy = (
        (drop_ins.BENCHMARKS["linear_cross_entropy"], []),
        torch.nn.functional.cross_entropy,
    )
    monkeypatch.setattr(
        torch.nn.functional,
        "cross_entropy",
        lambda x, *rest, **more: shapes.append(x.shape) or entropy(x, *rest, **more),
    )
    problem = benchmark.problem_of("linear_cross_entropy", shrunk(workload), quick=False, rows=100 / 24)
    contenders.on_torch(problem)["eager"].step()
    assert shapes == [(15, 24)]
    assert problem.suite.flops(*problem.arguments) == 2 * 15 * 24 * 24


@pytest.mark.parametrize(
    ("fields", "seconds", "peers"),
    [
        ({"dtype": "float32"}, 1.1e-3, {"eager", "compile", "numpy"}),
        ({"dtype": "float32"}, 0.9e-3, {"eager", "compile"}),
        ({"dtype": "bfloat16"}, 1.1e-3, {"eager", "compile"}),
        ({"dtype": "bfloat16", "against_float32": True}, 1.1e-3, {"float32"}),
    ],
)
def test_the_peers_of_a_product(measured, fields, seconds, peers):
    assert set(measured("mul", "mul", seconds, **fields).timings) == {"tvmops", *peers}


def test_the_limit_is_the_longest_of_three_times(measured):
    def limit(**machine):
        result = measured("mul", "by 64×64", **machine)
        return result.limited_by, result.limit

    assert limit() == ("autograd", 1e-5)
    assert limit(flops_rate=1) == ("arithmetic", 3 * 2 * 24**3)
    # Both factors are read twice and get a gradient. The result is written, and its gradient is read.
    assert limit(bytes_rate=1) == ("memory", 8 * 4 * 24**2)


def shrunk_for_cuda(operator):
    return [shrunk(one) for one in suites.load(operator).benchmarks if "cuda" in one.targets]


@pytest.mark.parametrize("operator", ops.catalogue())
def test_pytorch_makes_the_arrays_that_numpy_does(operator):
    for workload in shrunk_for_cuda(operator):
        arrays, tensors = (
            nested.listed(workload.make(source.random, workload.shape))
            for source in (data.OnHost(), data.OnDevice("cpu"))
        )
        assert all(isinstance(one, torch.Tensor) for one in tensors)
        assert [(one.shape, data.type_of(one)) for one in tensors] == [(one.shape, one.dtype.name) for one in arrays]


@pytest.mark.parametrize("operator", ops.catalogue())
def test_a_rehearsal_can_shrink_every_case(operator):
    for workload in shrunk_for_cuda(operator):
        arrays = nested.listed(workload.make(data.OnHost().random, workload.shape))
        assert max(one.size for one in arrays) <= 100_000, workload.name


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_tensors_that_differ_are_not_timed(wrong):
    field = {
        name: contenders.Contender(None, lambda value=value: (torch.full((3,), value),))
        for name, value in (("tvmops", 1.0), ("eager", wrong))
    }
    with pytest.raises(benchmark.Error, match="tvmops and eager differ"):
        benchmark._check_agreement(benchmark.workloads("mul")[0], field)


def test_steal_time_is_a_share_of_the_work_of_our_cpus(tmp_path, monkeypatch):
    monkeypatch.setattr(steal, "_STAT", tmp_path / "stat")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1})
    assert steal.share_since(steal.ticks()) is None
    (tmp_path / "stat").write_text(
        "cpu 9 9 9 9 9 9 9 9 0 0\ncpu0 1 1 1 1 1 1 1 1 0 0\ncpu1 5 5 5 5 5 5 5 5 0 0\nctxt 3\n"
    )
    start = steal.ticks()
    (tmp_path / "stat").write_text("cpu0 1 1 1 1 1 1 1 900 0 0\ncpu1 55 15 25 700 70 10 10 15 0 0\n")
    assert steal.share_since(start) == 0.1


@pytest.mark.parametrize(("stolen", "warns"), [(0.02, False), (0.04, True)])
def test_results_are_written_as_they_come_and_outlive_failures(tmp_path, monkeypatch, stolen, warns):
    path, written = tmp_path / "b.json", []

    def measure(operator, number, *_):
        written.append(len(json.loads(path.read_text())["results"]) if number else 0)
        if number == 1:
            raise ZeroDivisionError("planted")
        timings = {"tvmops": Timing(1, 2, 0), "numpy": Timing(1, 3, 0)}
        return Result(operator, f"case {number}", (1,), "float32", timings, 1, "memory", (2, 4), (0, 0.7), stolen)

    def run_jobs(function, jobs, processes):
        for name, job in jobs.items():
            if "short rows" in name:
                raise click.ClickException("a worker process died")
            yield function(*job)

    monkeypatch.setattr(benchmark, "measure", measure)
    monkeypatch.setattr(common, "run_jobs", run_jobs)
    output = command("bench", "p_norm", "--no-torch", "--json", path, status=1)
    document = json.loads(path.read_text())
    assert written == [0, 1, 1, 2, 3, 4]
    assert [result["name"] for result in document["results"]] == [f"case {number}" for number in (0, 2, 4, 5, 6)]
    assert list(document["failures"].values()) == ["ZeroDivisionError: planted", "a worker process died"]
    assert not document["complete"]
    assert "2 of 7 cases failed" in output
    assert "2/4 MISSED" in output
    assert ("was stolen during 5 of 5 cases" in output) == warns


def test_a_case_that_takes_too_long_fails():
    output = command("bench", "label_smooth", "--quick", "--no-torch", "--timeout", 0.001, status=1)
    assert "or the case took over 0.001 s" in output
