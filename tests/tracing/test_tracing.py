"""``torch.compile``, ``torch.export`` and PyTorch's other ways of running a program."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import tvmops
from calls import CHECKED_IN_CI, OPERATORS
from helpers import ROOT, assert_close, python, require_opencl
from traced_calls import COMPANIONS, DIFFERENTIABLE
from tvmops.torch import functional, mmcv, mmdet, transformers, vision


def clipped(x, w, y):
    arrays = [x * 1, w.T * 1]
    return tvmops.clip_by_global_norm_(arrays, 0.5), arrays


def into_out(x, w, y):
    out, second = torch.empty_like(x), torch.empty_like(w)
    results = tvmops.sigmoid_focal_loss_and_grad(x, y, out=out), tvmops.mul_grad(x, x, w, out=(None, second))
    return results, out + 1, second + 1


DROP_INS = {
    "mmcv": lambda x, w, y: mmcv.sigmoid_focal_loss(x, y - 1) + mmcv.softmax_focal_loss(x, y - 1),
    "mmdet": lambda x, w, y: FOCAL(x, y, y * 0.5, avg_factor=y.sum()) + FOCAL(x, y) + ENTROPY(x, y - 1),
    "vision": lambda x, w, y: vision.sigmoid_focal_loss(x, (x > 0).float(), -1),
    "transformers": lambda x, w, y: transformers.ForCausalLMLoss(x[None], y[None], 5),
    "functional": lambda x, w, y: (
        functional.cross_entropy(functional.normalize(x), y)
        + functional.linear_cross_entropy(x, w, y)
        + functional.binary_cross_entropy_with_logits(functional.vector_norm(x, dim=1), y / 5)
    ),
    "module": lambda x, w, y: MODULE(x, y),
}
FOCAL, ENTROPY = mmdet.FocalLoss(loss_weight=2.0), mmdet.CrossEntropyLoss(use_sigmoid=True, avg_non_ignore=True)
MODULE = tvmops.torch.SigmoidFocalLoss(weight=torch.rand(5))
WITH_GRADIENT, WITHOUT = DIFFERENTIABLE | DROP_INS, COMPANIONS | {"clip": clipped, "out": into_out}
every = pytest.mark.parametrize("name", WITH_GRADIENT | WITHOUT)


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def inputs(rows, gradient=True, dtype=torch.float32):
    x, w = (torch.randn(count, 5).to(dtype).requires_grad_(gradient) for count in (rows, 5))
    return x, w, torch.randint(5, (rows,))


def outcome(function, arguments):
    """The results, and the gradients for an upstream gradient that depends on the position."""
    results = [result for result in tree_leaves(function(*arguments)) if result is not None]
    if not results[0].requires_grad:
        return results
    upstream = torch.arange(2, 2 + results[0].numel()).reshape(results[0].shape).to(results[0].dtype)
    return [*results, *torch.autograd.grad(results[0], arguments[:2], upstream, materialize_grads=True)]


def assert_agree(traced, function, arguments):
    """A traced loss scales its gradient before the last rounding, and an eager one may do so after it."""
    for got, expected in zip(outcome(traced, arguments), outcome(function, arguments), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert (got - expected).abs().max() <= 1e-6 * expected.abs().max()


@every
def test_one_graph_serves_every_shape(name):
    function = (WITH_GRADIENT | WITHOUT)[name]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (7, 12, 1031):
        with torch.compiler.set_stance("default" if rows == 7 else "fail_on_recompile"):
            assert_agree(compiled, function, inputs(rows, name in WITH_GRADIENT))


class Program(torch.nn.Module):
    def __init__(self, *functions):
        super().__init__()
        self.functions = functions

    def forward(self, x, w, y):
        results = [function(x, w, y) for function in self.functions]
        return results if len(results) == 1 else sum(result.sum() for result in results)


ROWS = {0: torch.export.Dim("rows", min=2)}


@every
def test_export(name):
    function = (WITH_GRADIENT | WITHOUT)[name]
    example = inputs(7, name in WITH_GRADIENT)
    exported = torch.export.export(Program(function), example, dynamic_shapes=(ROWS, None, ROWS))
    assert "torch.ops.tvmops." in str(exported.graph)
    assert_agree(exported.module(), function, inputs(12, name in WITH_GRADIENT))


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_program_trains_in_another_process(tmp_path, strict):
    program, arguments = Program(*DIFFERENTIABLE.values()), inputs(12)
    exported = torch.export.export(program, inputs(7, False), dynamic_shapes=(ROWS, None, ROWS), strict=strict)
    torch.export.save(exported.run_decompositions(), tmp_path / "program.pt2")
    torch.save((arguments, torch.autograd.grad(program(*arguments), arguments[:2])), tmp_path / "data.pt")
    python(
        """
        import os, torch, tvmops.torch, own_operators
        os.chdir(os.environ["FOLDER"])
        arguments, expected = torch.load("data.pt")
        got = torch.autograd.grad(torch.export.load("program.pt2").module()(*arguments), arguments[:2])
        assert all((a - b).abs().max() <= 1e-6 * b.abs().max() for a, b in zip(got, expected, strict=True))
        """,
        FOLDER=tmp_path,
        PYTHONPATH=ROOT / "tests",
    )


@pytest.mark.slow
def test_inductor():
    for program, gradient in ((Program(*WITH_GRADIENT.values()), True), (Program(clipped), False)):
        compiled = torch.compile(program, fullgraph=True, dynamic=True)
        for rows in (7, 12):
            assert_agree(compiled, program, inputs(rows, gradient))


@pytest.mark.slow
def test_the_first_call_of_a_process_may_be_compiled():
    python(
        """
        import tvmops, torch
        compiled = torch.compile(lambda x: tvmops.p_norm(x), fullgraph=True, backend="aot_eager")
        assert compiled(torch.tensor([3.0, 4.0])) == 5
        """
    )


class Calls(TorchDispatchMode):
    """Notes the calls of our operators."""

    def __init__(self):
        super().__init__()
        self.noted = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "tvmops":
            self.noted.append((operator, arguments))
        return operator(*arguments, **options or {})


def operator_calls(name):
    with Calls() as calls:
        outcome((WITH_GRADIENT | WITHOUT)[name], inputs(7, name in WITH_GRADIENT))
    return calls.noted


@pytest.mark.slow
@pytest.mark.parametrize("name", [*DIFFERENTIABLE, *COMPANIONS, "clip"])
def test_opcheck(name):
    for operator, arguments in operator_calls(name):
        gradient = name in DIFFERENTIABLE and "backward" not in operator.name()

        def leaf(tensor, gradient=gradient):
            return tensor.detach().requires_grad_(gradient and tensor.requires_grad)

        report = torch.library.opcheck(operator, torch.utils._pytree.tree_map_only(torch.Tensor, leaf, arguments))
        assert set(report.values()) == {"SUCCESS"}


def test_those_calls_reach_every_operator():
    reached = {operator.name() for name in WITH_GRADIENT | WITHOUT for operator, _ in operator_calls(name)}
    names = [function.__name__ for name in CHECKED_IN_CI for function in OPERATORS[name].functions] + ["own"]
    differentiable = [f"{name}_backward" for name in names if not name.endswith(("_grad", "_"))]
    assert reached == {f"tvmops::{name}" for name in (*names, *differentiable)}


@pytest.mark.slow
def test_an_operator_that_is_defined_or_edited_after_compiling():
    def times(factor):
        return tvmops.elementwise(lambda x, *, kind=None: x * factor)

    x = torch.ones(3, requires_grad=True)
    assert torch.compile(tvmops.p_norm, backend="aot_eager", fullgraph=True)(x) > 0
    first, second = times(2), times(3)
    both = torch.compile(lambda x: first(x) + second(x, kind="any"), backend="aot_eager", fullgraph=True)
    assert torch.autograd.grad(both(x).sum(), x)[0].tolist() == [5, 5, 5]
    call = make_fx(lambda x: first(x))(x.detach())
    (node,) = [node for node in call.graph.nodes if node.target is torch.ops.tvmops.own.default]
    with pytest.raises(tvmops.Error, match="a formula that no operator has now"):
        node.target([x.detach()], [], node.args[2].replace("formula 1 ", "formula 1 0"))


def test_eager_calls_use_no_custom_operator():
    arguments = inputs(7)
    with torch.profiler.profile() as profile:
        outcome(Program(*DIFFERENTIABLE.values()), arguments)
    names = {event.name for event in profile.events()}
    assert "TvmopsFunction" in names
    assert not [name for name in names if name.startswith("tvmops::")]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_autocast_inside_a_graph(name):
    def function(*arguments):
        with torch.autocast("cpu", torch.bfloat16):
            return DIFFERENTIABLE[name](*arguments)

    x, _, y = inputs(7, dtype=torch.bfloat16)
    assert_agree(torch.compile(function, fullgraph=True, backend="aot_eager"), function, (x, inputs(7)[1], y))


def test_checkpointing_inside_a_graph():
    program = Program(*DIFFERENTIABLE.values())
    compiled = torch.compile(
        lambda *a: checkpoint(program, *a, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert_agree(compiled, program, inputs(7))


def test_other_ways_to_run_a_graph():
    program = Program(*DIFFERENTIABLE.values())
    with torch.inference_mode():
        assert_agree(torch.compile(program, fullgraph=True, backend="aot_eager"), program, inputs(7, False))
    assert_agree(torch.compile(program, fullgraph=True, backend="eager"), program, inputs(7))
    assert_agree(make_fx(program)(*inputs(7)), program, inputs(7))
    assert_agree(make_fx(program, tracing_mode="symbolic")(*inputs(7)), program, inputs(9))


def test_a_number_that_changes_at_every_step_does_not_compile_again():
    def step(x, y, count):
        return FOCAL(x, y, avg_factor=count)

    counter, (x, _, y) = CompileCounterWithBackend("aot_eager"), inputs(7)
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for count in (2.5, 3.5, 4.5, 5.5, 6.5):
        assert_close(compiled(x, y, count), step(x, y, count))
    assert counter.frame_count <= 2


def test_options_and_upstream_numbers_that_are_arguments():
    def step(x, axes, weight, upstream):
        norms = tvmops.p_norm(x, axis=axes), tvmops.softmax_cross_entropy(x, x > 0, weight=weight)
        return *norms, tvmops.normalize_grad(upstream, x), tvmops.normalize_grad(x.float().sum(), x)

    compiled, x = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager"), torch.randn(4, 3, 2).half()
    for arguments in (((1, 2), [1.5, 2.5], 2.0), ((0, 2), [1.5, 3.5], 3.0)):
        assert_agree(compiled, step, (x, *arguments))


def test_rows_that_depend_on_the_data():
    def step(x, w, y):
        (kept,) = torch.nonzero(y > 1, as_tuple=True)
        return tvmops.softmax_cross_entropy(x[kept], y[kept])

    assert_agree(torch.compile(step, fullgraph=True, backend="aot_eager"), step, inputs(12))


@pytest.mark.parametrize("name", ["focal", "softmax", "linear by row"])
def test_a_label_out_of_range_gives_a_row_of_nan(name):
    x, w, _ = inputs(3)
    compiled = torch.compile(DIFFERENTIABLE[name], fullgraph=True, backend="aot_eager")
    loss, dx, _ = outcome(compiled, (x, w, torch.tensor([0, 9, 1])))
    for values in (loss.reshape(3, -1), dx):
        assert values.isnan().all(1).tolist() == values.isnan().any(1).tolist() == [False, True, False]


def test_bad_arguments_are_refused_while_tracing():
    with pytest.raises(tvmops.Error, match=r"sigmoid_focal_loss: labels has shape \(5, 5\)"):
        torch.export.export(Program(lambda x, w, y: tvmops.sigmoid_focal_loss(x, w)), inputs(7, False))
    with pytest.raises(tvmops.Error, match="sample_weight requires a gradient"):
        make_fx(lambda x, w, y: tvmops.sigmoid_focal_loss(x, y, sample_weight=w[0]))(*inputs(7))


def test_numpy_arrays_break_the_graph():
    compiled = torch.compile(lambda x, values: x + float(tvmops.p_norm(values)), backend="aot_eager")
    assert compiled(torch.ones(()), np.array([3.0, 4.0])) == 6


@pytest.mark.slow
def test_a_target_inside_a_graph():
    require_opencl()

    def function(x, w, y):
        return tvmops.p_norm(x, axis=1, target="opencl")

    assert_agree(torch.compile(function, fullgraph=True, backend="aot_eager"), function, inputs(7))
