"""Find the kernel for a call: in memory, else in a bundle, else in the cache, else by compiling it."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401
import contextlib
import functools
import logging  # noqa: F401
import os
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from tvmops import system
from tvmops.errors import SetupError
from tvmops.formats import buckets
from tvmops.formats.spec import Entry, Form, Kernel, KernelSpec, Knobs
from tvmops.runtime import bundles, jit, tuned


class Device(Protocol):
    """Something that runs kernels. There is one object for each, so identity tells whether two share their memory."""

    target: str
    #: For messages.
    name: str
    has_float64: bool

    @property
    def model(self) -> str:
        """What the maker calls it."""

    @property
    def arch(self) -> str:
        """The architecture to build for."""

    @property
    def archs(self) -> Sequence[str]:
        """Every architecture whose code it runs, the best first."""

    def __hash__(self) -> int: ...

    def load(self, spec: KernelSpec) -> Kernel:
        """The kernel for `spec`, from the cache or newly compiled."""

    def adopt(self, entry: Entry, code: bundles.Code) -> Kernel:
        """A kernel that was built elsewhere. This writes nothing to disk."""


class OverLimitError(SetupError):
    """A kernel needs more than the device gives it. Code for one of `archs` may do."""

    def __init__(self, message: str, archs: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.archs = archs


loaded: dict[tuple[Entry, Device, str, str, str], Kernel] = {}
#: Those that calls can do without, and that were looked for in vain.
missing: set[tuple[Entry, Device, str, str, str]] = set()
#: The memo of `tvmops.tracing.prepared`, whose calls hold kernels too.
prepared: dict[Hashable, Any] = {}
#: Supplies kernels in place of `usual`, to watch a call or to run it on other code.
interceptor: ContextVar[Callable[[Form, Device], Kernel] | None] = ContextVar("interceptor", default=None)
_loading = threading.RLock()
#: Ends the wait of a fork that itself holds something which the loading thread needs.
_FORK_SECONDS = 120


def _hold_lock() -> None:
    _loading.acquire(timeout=_FORK_SECONDS)


def _release_lock() -> None:
    with contextlib.suppress(RuntimeError):
        _loading.release()


def _replace_lock() -> None:
    global _loading
    _loading = threading.RLock()


# A fork waits for a kernel that another thread is loading. The child would otherwise inherit half-imported modules,
# locks of Python's, TVM's and LLVM's that nobody will release, and the pipes that the parent reads its linker from.
# The last hook to be registered runs first. `logging` and `concurrent.futures` take locks in theirs that the compiler's
# imports need, so they are imported above.
system.around_forks(before=_hold_lock, after_in_parent=_release_lock, after_in_child=_replace_lock)


@contextlib.contextmanager
def intercepted(supply: Callable[[Form, Device], Kernel]) -> Iterator[None]:
    """Set the `interceptor` for this thread."""
    token = interceptor.set(supply)
    try:
        yield
    finally:
        interceptor.reset(token)


def specify(form: Form, device: Device, arch: str, knobs: Knobs) -> KernelSpec:
    """The spec of a kernel that serves a call."""
    return KernelSpec(*form, device.target, arch, knobs)


@contextlib.contextmanager
def _explaining(form: Form, device: Device, arch: str) -> Iterator[None]:
    try:
        yield
    except jit.NotBuiltError as error:
        operator = "" if form.entry.is_shared else f" {form.entry.operator}"
        if form.entry.formula:
            # A hash stands for the part of a name that C cannot hold.
            operator = re.sub(r"\w*[0-9a-f]{8}$", "OPERATOR", operator) + " --import MODULE"
        command = f"tvmops compile{operator} --target {device.target} --arch {arch} --dtype {form.dtype} -o BUNDLE"
        raise SetupError(
            f"the kernel {form.name} for {arch} is missing: {bundles.summary(form, device.target)}, and {error}. "
            f"Build it with `{command}`, and add that folder to TVMOPS_BUNDLE"
        ) from None


def _load(form: Form, device: Device, arch: str, load: Callable[[], Kernel]) -> Kernel:
    with _loading, _explaining(form, device, arch):
        try:
            return load()
        except OverLimitError as error:
            return _find(form, device, error.archs)


def _compiled(form: Form, device: Device, arch: str, knobs: Knobs) -> Kernel:
    return device.load(specify(form, device, arch, knobs))


def _find(form: Form, device: Device, archs: Sequence[str]) -> Kernel:
    choices: list[tuple[buckets.Bucket, Callable[[], Kernel]]]
    bundled = bundles.find(form, device.target, archs)
    if not bundled and (longer := form.entry.stand_in(form.variant)) != form.variant:
        bundled = bundles.find(form._replace(variant=longer), device.target, archs)
    if bundled:
        choices = [(bucket, functools.partial(device.adopt, form.entry, code)) for bucket, code in bundled]
    else:
        with _explaining(form, device, archs[0]):
            known = tuned.choices(form, device.target, archs[0], device.model)
        choices = [(bucket, functools.partial(_compiled, form, device, archs[0], knobs)) for bucket, knobs in known]
    guarded = [(bucket, functools.partial(_load, form, device, archs[0], load)) for bucket, load in choices]
    return buckets.dispatch(form.entry, guarded, has_stream=device.target != "llvm")


def usual(form: Form, device: Device) -> Kernel:
    """The kernel of `form` that calls on `device` use."""
    key = (form.entry, device, form.dtype, form.precision, form.variant)
    with _loading:
        if (found := loaded.get(key)) is None:
            found = loaded[key] = _find(form, device, device.archs)
    return found


def kernel(entry: Entry, device: Device, dtype: str, precision: str, variant: str = "general") -> Kernel:
    """One of an entry's kernels."""
    if supply := interceptor.get():
        return supply(Form(entry, dtype, precision, variant), device)
    return loaded.get((entry, device, dtype, precision, variant)) or usual(
        Form(entry, dtype, precision, variant), device
    )


def forget() -> None:
    """Make later calls look for their kernels again."""
    with _loading:
        loaded.clear()
        missing.clear()
        prepared.clear()
        tuned.forget()


def load_bundle(path: str | os.PathLike[str]) -> None:
    """Take kernels from the bundle that ``tvmops compile`` built at `path`, ahead of those of earlier bundles.

    Every file is checked against the manifest. A bundle is native code: load only one that you trust.

    >>> load_bundle("no/such/folder")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    tvmops.errors.BadValueError: ...folder does not exist; expected the folder of a bundle
    """
    with _loading:
        bundles.add(path)
        forget()
