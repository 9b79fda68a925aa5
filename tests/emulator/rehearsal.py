"""Turn a process into a rehearsal of the kit: no TVM, the emulator for a GPU, and benchmarks that are tiny."""

import contextlib
import functools
import hashlib
import json
import sys

from emulator.driver import Emulator
from emulator.small import shrunk
from tvmops.arrays import validate
from tvmops.bench import benchmark, limits, timers
from tvmops.runtime import cuda

_for_good = contextlib.ExitStack()
#: That of this process, once it has begun to rehearse cuda.
emulator = None


class _EmulatedTimer(timers.CudaTimer):
    """PyTorch cannot use the emulator. So the tensors are on the CPU, and only tvmops's kernels are emulated."""

    device = "cpu"

    def __init__(self, with_torch):
        super().__init__(with_torch)
        validate.place = _on_cuda
        # The peers are traced as they would be, but no C++ is compiled for them.
        self._torch.compile = functools.partial(self._torch.compile, backend="eager")

    def memory(self, call):
        return None


def _on_cuda(function, given, *rest, place=validate.place):
    return place(function, given or "cuda", *rest)


def begin(folder):
    """`folder` has ``images.json``, with the architecture and the source of each cubin or PTX by its checksum."""
    global emulator
    sys.modules["tvm"] = None
    workloads, limits.COPIED_BYTES, timers.CudaTimer = benchmark.workloads, 1 << 20, _EmulatedTimer
    benchmark.workloads = lambda operator: tuple(map(shrunk, workloads(operator)))
    if not (folder / "images.json").exists():
        return
    images, load = json.loads((folder / "images.json").read_text()), cuda.Gpu._kernel
    capability = divmod(int(next(iter(images.values()))[0].partition("_")[2]), 10)
    emulator = _for_good.enter_context(Emulator(capability).installed())

    def learn_and_load(gpu, entry, built):
        arch, source = images[hashlib.sha256(built.binary).hexdigest()]
        emulator.learn(built.binary, (folder / source).read_text(), arch)
        return load(gpu, entry, built)

    cuda.Gpu._kernel = learn_and_load
