"""No CPU kernel reads or writes past either end of an array."""

import signal
import textwrap

import pytest

from calls import every_call
from helpers import ROOT, python, sweep
from tvmops import dtypes, ops
from tvmops.runtime import host


def guarded(source):
    """The status of a process that runs `source`, its last call, and its errors."""
    prelude = f"import sys; sys.path.insert(0, {str(ROOT / 'tests')!r})\nfrom under_guard import *\n"
    prelude += "from tvmops.runtime import older_bundles\n"
    done = python(prelude + textwrap.dedent(source), check=False)
    return done.returncode, done.stdout.rstrip().rpartition("\n")[2], done.stderr


def assert_in_bounds(source):
    status, call, errors = guarded(source)
    assert status == 0, f"{call}\n{errors}"
    assert call


def test_the_calls_cover_every_function(random):
    called = {call.function.__name__ for call in every_call(random, 2, 3)}
    assert called == {function.__name__ for one in ops.catalogue().values() for function in one.functions}


@pytest.mark.slow
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("slot", [-3, -1], ids=["read", "write"])
def test_an_overrun_of_one_element_is_caught_and_named(slot, at_end):
    # The kernel's last three slots are the addresses of x, its norm and the result.
    status, call, errors = guarded(f"""
        import tvmops
        from calls import Call
        call, guard = Call(tvmops.normalize, (np.ones(37, np.float32),), {{}}), Guard({at_end})
        expected = call.run()
        def overrunning(form, device):
            def run(*slots):
                slots = list(slots)
                slots[{slot}] += {4 if at_end else -4}
                return kernels.usual(form, device)(*slots)
            return run
        with kernels.intercepted(overrunning):
            guard.run(call, expected)
    """)
    assert status in (-signal.SIGSEGV, -signal.SIGBUS), errors
    assert call.startswith("normalize('float32[37]',)")


def test_the_common_kernels():
    assert_in_bounds("sweep([(1, 2), (5, 3), (37, 91), (3, 1025)])")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", sweep(dtypes.FLOATS, ["bfloat16"]))
def test_every_kernel_at_every_tail_and_width(dtype):
    assert_in_bounds(f"""
        sweep(TAILS + WIDTHS + BLOCKS[:2], {dtype!r}, rare=True)
        sweep(HEIGHTS + BLOCKS[2:], {dtype!r})
        sweep(TAILS[1:], {dtype!r}, backward=True)
        sweep(TAILS[1:], {dtype!r}, rare=True, operators=["softmax_cross_entropy"], backward=True)
        with older_bundles.forcing(True):
            sweep(TAILS[1:], {dtype!r}, rare=True, operators=["linear_cross_entropy"])
        assert not unreached({dtype!r}), unreached({dtype!r})
    """)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", sweep(dtypes.FLOATS, ["bfloat16"]))
def test_every_regime_of_a_product(dtype):
    assert_in_bounds(f"""
        from calls import Call
        from products import REGIMES, in_every_order, whole_numbers
        from tvmops.ops.linear import linear
        random = np.random.default_rng(0)
        for rows, depth, columns in [*REGIMES, *random.integers(1, 100, (60, 3))]:
            shapes = (rows, depth), (depth, columns), (columns,)
            x, y, bias = (whole_numbers(random, {dtype!r}, *shape) for shape in shapes)
            for left, right in in_every_order(x, y):
                call = Call(linear, (left, right.T, bias), {{}})
                for guard in GUARDS:
                    guard.run(call, call.run())
    """)


@pytest.mark.slow
def test_formulas():
    assert_in_bounds("""
        from calls import Call
        from own_operators import huber, rms_norm
        for shape in TAILS[1:] + WIDTHS + BLOCKS:
            x, w = (np.random.default_rng(0).random(one, np.float32) for one in (shape, shape[1]))
            for operator in (huber, rms_norm):
                for call in (Call(operator, (x, w), {}), Call(operator.grad, (1.5, x, w), {})):
                    for guard in GUARDS:
                        guard.run(call, call.run())
    """)


@pytest.mark.slow
def test_results_that_bypass_the_caches():
    assert_in_bounds("sweep([(8301, 1021)], operators=['label_smooth'])")


ONE_OF_EACH_TEMPLATE = ["sigmoid_focal_loss", "p_norm", "softmax_cross_entropy", "mul"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", host.architectures()[:-1])
def test_older_instruction_sets(arch):
    assert_in_bounds(f"""
        from helpers import loading
        with loading(lambda _: {{"arch": {arch!r}}}):
            sweep(TAILS + HEIGHTS + WIDTHS + BLOCKS, operators={ONE_OF_EACH_TEMPLATE})
    """)
