"""The count of mmdetection's configurations, and the benchmark against its classes."""

import pytest

from helpers import require_module

pytestmark = pytest.mark.slow
require_module("mmdet", imported=False)


def test_the_count_finds_default_losses_missing_ones_and_wrong_ones(monkeypatch):
    tool = require_module("count_configs")
    assert {name for name, _ in tool.losses_in({"type": "RetinaHead"})} == {"CrossEntropyLoss", "SmoothL1Loss"}
    found, unread = tool.count(["ghm", "tood"])
    assert not unread
    assert {(path.parts[0], *sorted(faults)) for path, faults in found.items()} == {
        ("tood",),
        ("ghm", "GHMC: no drop-in", "GHMR: no drop-in"),
    }
    monkeypatch.setattr("tvmops.torch.mmdet.GIoULoss", tool.tvmops.torch.mmdet.DIoULoss)
    assert "other results" in tool.fault.__wrapped__("GIoULoss", "{}")


def test_the_benchmark_s_peers_agree_with_the_drop_ins(monkeypatch):
    tool = require_module("bench_detection")
    monkeypatch.setattr(tool.benchmark, "_QUICK_ELEMENTS", 30_000)
    monkeypatch.setattr("torch.compile", lambda function, **_: function)
    for operator, workload in tool.CASES:
        field = require_module("tvmops.bench.contenders").on_torch(tool.benchmark.problem_of(operator, workload, True))
        assert ["Tvmops" in field[name].step()[0].grad_fn.name() for name in ("tvmops", "eager")] == [True, False]
        tool.benchmark._check_agreement(workload, field)
