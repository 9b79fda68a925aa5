"""What calls do with a bundle that was built before one of their kernels existed.

Such a deployment may have no compiler, so each call must keep a way that needs only the kernels of that release. All
those ways begin here. Bundles of 0.1.0 lack three kinds of kernel:

- The host's copy between layouts. NumPy copies instead.
- Those that take a table of arrays. Each array then has a launch of its own, as a very large one always does.
- The pieces of the language-model head. `tvmops.ops.families.head.older` has the sequence of that release.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar

from tvmops.errors import SetupError
from tvmops.formats.spec import Form, Kernel
from tvmops.runtime import bundles, kernels
from tvmops.runtime.kernels import Device
from tvmops.runtime.places import AbsentDevice, Place, Stream

_forced: ContextVar[bool | None] = ContextVar("forced", default=None)


@contextlib.contextmanager
def forcing(is_older: bool) -> Iterator[None]:
    """Within the block, `has_only` gives this answer, whatever bundles there are."""
    token = _forced.set(is_older)
    try:
        yield
    finally:
        _forced.reset(token)


def has_only(older: Form, newer: Form, place: Place) -> bool:
    """Whether a bundle has the kernel `older`, and none has the one that replaces it."""
    if (forced := _forced.get()) is not None:
        return forced
    if isinstance(place, AbsentDevice) or not bundles.active():
        return False
    found = [bool(bundles.find(form, place.device.target, place.device.archs)) for form in (older, newer)]
    return found == [True, False]


def is_optional(form: Form, device: Device) -> bool:
    """Whether calls can do without this kernel, so that an interceptor may give None for it."""
    return device.target in form.entry.optional_on


def _is_left_out(form: Form, device: Device) -> bool:
    """Whether a bundle lacks the kernel, and may be all that there is to run its operator."""
    held = [bundle.manifest for bundle in bundles.active() if bundle.manifest.target == device.target]
    is_served = any(form.entry.is_shared or "p_norm.forward" in manifest.entries for manifest in held)
    return is_served and not bundles.find(form, device.target, device.archs)


def is_at_hand(form: Form, device: Device) -> bool:
    """Whether an optional kernel is in a bundle, or else can be built."""
    key = (form.entry, device, *form[1:])
    if key not in kernels.loaded and key not in kernels.missing:
        try:
            if not _is_left_out(form, device):
                kernels.usual(form, device)
        except SetupError:
            pass
        if key not in kernels.loaded:
            kernels.missing.add(key)
    return key in kernels.loaded


def optional(place: Place, form: Form) -> Kernel | None:
    """`Place.kernel`, or None where calls must do without."""
    if not (kernels.interceptor.get() or is_at_hand(form, place.device)):
        return None
    kernel = kernels.kernel(form.entry, place.device, *form[1:])
    return functools.partial(kernel, place) if kernel is not None and isinstance(place, Stream) else kernel
