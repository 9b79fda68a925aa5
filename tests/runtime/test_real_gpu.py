"""What only a real GPU can show. The kit runs these too, so they must work from a bundle, without TVM."""

from unittest import mock

import numpy as np
import pytest
import torch

import libraries
import tvmops
from calls import CHECKED_IN_CI, calls_of, cases, mapped
from helpers import assert_accurate, assert_close, assert_same, command, focal, normal
from tvmops.checks.suite import Case, stored
from tvmops.nested import listed, present
from tvmops.runtime import artifact, bundles, kernels
from tvmops.tracing.prepared import SIGHTINGS

pytestmark = pytest.mark.usefixtures("real_gpu")
#: Clock cycles of a GPU: about a second.
PAUSE = 2_000_000_000


def loss_and_gradient(loss_of, x, labels):
    loss = loss_of(x, labels)
    return loss.detach(), torch.autograd.grad(loss, x)[0]


def penalised(x, labels):
    return focal(x, labels, reduction="mean") + tvmops.p_norm(x)


def test_a_step_follows_the_work_on_a_side_stream():
    x = libraries.real_torch().put(np.ones((300, 300), np.float32)).requires_grad_()
    torch.autograd.grad(tvmops.p_norm(x), x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(PAUSE)
        x.detach().fill_(-2)
        norm = tvmops.p_norm(x)
        (gradient,) = torch.autograd.grad(norm, x)
    torch.cuda.synchronize()
    assert_close(norm.cpu(), 600)
    assert_close(gradient.cpu(), np.full((300, 300), -2 / 600))


def test_a_call_does_not_synchronise(random):
    x = libraries.real_torch().put(normal(random, 300, 300))
    tvmops.p_norm(x)
    torch.cuda._sleep(PAUSE)
    tvmops.p_norm(x)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_a_cuda_graph_captures_a_step_on_a_side_stream(random):
    library = libraries.real_torch()
    x, labels = library.put(normal(random, 5000, 91)).requires_grad_(), library.put(random.integers(0, 92, 5000))
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        loss_and_gradient(penalised, x, labels)
    with torch.cuda.graph(graph, stream=side):
        captured = loss_and_gradient(penalised, x, labels)
    x.detach().mul_(2)
    graph.replay()
    for got, expected in zip(captured, loss_and_gradient(penalised, x, labels), strict=True):
        assert_same(library.get(got), library.get(expected))


def test_a_cuda_graph_captures_every_function(random):
    library = libraries.real_torch()
    named = [pair for pair in cases(random, 40, 96, weight_type="float32") if pair[0] in CHECKED_IN_CI]
    for call in (call for pair in named for call in calls_of(random, *pair)):
        expected, graph = present(listed(call.run(library.put))), torch.cuda.CUDAGraph()
        given = call._replace(arguments=mapped(library.put, call.arguments), options=mapped(library.put, call.options))
        with torch.cuda.graph(graph):
            captured = present(listed(given.run()))
        graph.replay()
        for got, first in zip(captured, expected, strict=True):
            assert_same(library.get(got), library.get(first))


def test_a_prepared_step_has_the_bits_of_the_first(random):
    library = libraries.real_torch()
    x, labels = library.put(normal(random, 500, 91)).requires_grad_(), library.put(random.integers(0, 92, 500))
    steps = [loss_and_gradient(penalised, x, labels) for _ in range(3 * SIGHTINGS)]
    assert any(getattr(memo, "replays", ()) for memo in kernels.prepared.values())
    for got, first in zip(steps[-1], steps[0], strict=True):
        assert_same(library.get(got), library.get(first))


def test_a_call_follows_the_work_on_cupy_s_stream():
    cupy = pytest.importorskip("cupy")
    libraries.real_torch()
    x = cupy.ones((300, 300), np.float32)
    tvmops.p_norm(x)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            torch.cuda._sleep(PAUSE)
        x.fill(2)
        norm = tvmops.p_norm(x)
        side.synchronize()
    assert isinstance(norm, cupy.ndarray)
    assert_close(norm.get(), 600)


def test_autocast_follows_pytorch_on_cuda():
    x = libraries.real_torch().put(np.ones((4, 4), np.float16))
    with torch.autocast("cuda"):
        assert tvmops.mul(x.float(), x).dtype == (x.float() @ x).dtype
        assert tvmops.p_norm(x).dtype == torch.linalg.vector_norm(x).dtype


def test_a_compiled_step_has_the_eager_values(random):
    library = libraries.real_torch()
    x, labels = library.put(normal(random, 500, 91)).requires_grad_(), library.put(random.integers(0, 92, 500))

    def doubled(x, labels):
        return focal(2 * x, labels, reduction="mean")

    compiled = loss_and_gradient(torch.compile(doubled, fullgraph=True), x, labels)
    for got, expected in zip(compiled, loss_and_gradient(doubled, x, labels), strict=True):
        assert_close(library.get(got), library.get(expected))


def test_the_driver_compiles_a_bundle_s_ptx(random, real_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(bundles, "_added", [])
    if not bundles.active():
        chosen = "mul", "softmax_cross_entropy", "--dtype", "float16", "--target", "cuda"
        command("compile", *chosen, "--arch", real_gpu.arch, "-o", tmp_path / "bundle")
        tvmops.load_bundle(tmp_path / "bundle")
    monkeypatch.setattr(real_gpu, "archs", [arch for arch in real_gpu.archs if arch.startswith("compute")])
    monkeypatch.setattr(artifact, "fetch", mock.Mock(side_effect=AssertionError("not from the bundle")))
    x = stored(normal(random, 70, 136), "float16")
    with mock.patch.dict(kernels.loaded, clear=True):
        assert_accurate("mul", Case((x, x.T), {}), "float16", "cuda")
        assert_accurate("softmax_cross_entropy", Case((x, random.integers(0, 136, 70)), {}), "float16", "cuda")
