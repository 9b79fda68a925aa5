"""The benchmarks at sizes that an emulator can run."""

import dataclasses
import functools

_LONGEST = 24


def shrunk(workload):
    """`workload` with no long axis. The sizes that its shape leaves out are the keywords of its maker."""
    make = workload.make
    if isinstance(make, functools.partial):
        make = functools.partial(make, **{name: min(size, _LONGEST) for name, size in make.keywords.items()})
    return dataclasses.replace(workload, shape=tuple(min(size, _LONGEST) for size in workload.shape), make=make)
