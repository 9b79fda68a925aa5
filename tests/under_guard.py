"""Runs calls on arrays that touch unreadable pages. Each is printed first, so the last line names one that faults."""

import ctypes
import math
import mmap
import resource
from unittest import mock

import numpy as np

from calls import CHECKED_IN_CI, OPERATORS, bits, calls_of, cases, mapped
from tvmops import dtypes
from tvmops.arrays import array
from tvmops.checks import accuracy
from tvmops.runtime import kernels, llvm

ROOM = 64 << 20
TAILS = [(1, length) for length in range(131)]
HEIGHTS = [(rows, width) for rows in range(131) for width in (1, 2 + rows % 7)]
WIDTHS = [(2 + 11 * width % 37, width) for width in range(1, 71)]
#: These are cut into several tasks, chunks or panels.
BLOCKS = [(3, 1025), (1025, 3), (2, 70_001), (20_001, 5), (301, 263)]

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


class Guard:
    """Places arrays right before an unreadable page, or right after one."""

    def __init__(self, at_end):
        self.at_end, self.rooms, self.used = at_end, [], 0

    def _add_room(self):
        whole = np.frombuffer(mmap.mmap(-1, 3 * ROOM, flags=mmap.MAP_PRIVATE), np.uint8)
        for offset in (0, 2 * ROOM):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + offset), ROOM, 0) == 0
        self.rooms.append(whole[ROOM : 2 * ROOM])

    def empty(self, shape, dtype):
        if self.used == len(self.rooms):
            self._add_room()
        room, size = self.rooms[self.used], math.prod(shape) * dtypes.ITEMSIZE[dtype]
        self.used += 1
        return np.ndarray(shape, dtypes.NUMPY[dtype], room, ROOM - size if self.at_end else 0)

    def place(self, values):
        if not values.flags.c_contiguous:
            return self.place(values.T).T
        placed = self.empty(values.shape, values.dtype.name)
        placed[...] = values
        return placed

    def blank(self, values):
        placed = self.empty(values.shape, values.dtype.name)
        placed[...] = 77
        return placed

    def run(self, call, expected):
        """Inputs, ``out`` and the arrays that the call makes for itself are all guarded."""
        print(call, "at the end" if self.at_end else "at the start", flush=True)
        self.used, allocate = 0, array.allocate
        out = mapped(self.blank, expected[0][1] if call.function.__name__.endswith("_and_grad") else expected[0])
        array.allocate = self.empty
        try:
            assert bits(call.run(self.place, out=out)) == bits(expected)
        finally:
            array.allocate = allocate

    def run_backward(self, operator, case, dtype, random):
        print(operator, "through autograd", case.arguments[0].shape, flush=True)
        self.used = 0
        with mock.patch.object(array, "allocate", self.empty):
            shares = [found.share for _, found in accuracy.through_autograd(operator, case, dtype, random, "llvm")]
        assert self.used
        assert max(shares) <= 1


GUARDS = Guard(at_end=True), Guard(at_end=False)


def sweep(shapes, dtype="float32", rare=False, operators=CHECKED_IN_CI, backward=False):
    random = np.random.default_rng(0)
    for shape in shapes:
        for operator, case in cases(random, *shape, dtype, rare):
            for call in calls_of(random, operator, case) if operator in operators else ():
                expected = call.run()
                for guard in GUARDS:
                    guard.run(call, expected)
            if backward and operator in operators and case.options.get("reduction", "none") != "none":
                for guard in GUARDS:
                    guard.run_backward(operator, case, dtype, random)


def unreached(dtype):
    """The CPU kernels of a type that this process has not run. Of a formula's, those with all gradients count."""
    forms = [form for name in CHECKED_IN_CI for entry in OPERATORS[name].own_entries for form in entry.forms("llvm")]
    forms = [form for form in forms if not form.entry.has_more_variants or form.variant == form.entry.variants[-1]]
    return [f.name for f in forms if f.dtype == dtype and (f.entry, llvm.CPU, *f[1:]) not in kernels.loaded]
