"""Watch the kernels of calls, which otherwise run as they would have."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from tvmops.frameworks import copying
from tvmops.runtime import kernels, llvm, older_bundles
from tvmops.runtime.spec import Form, Kernel


def is_optional(form: Form, device: kernels.Device) -> bool:
    """Whether an interceptor may give None for this kernel, which leaves its work to NumPy."""
    return form.entry is copying.COPY and device is llvm.CPU


def _usual(form: Form, device: kernels.Device) -> Kernel | None:
    if is_optional(form, device):
        # A new context has no interceptor.
        return contextvars.Context().run(older_bundles.host_copy, form)
    return kernels.usual(form, device)


def launches(note: Callable[[Form, tuple[Any, ...]], None]) -> AbstractContextManager[None]:
    """Within the block, `note` is told of each launch on this thread, with its slots."""
    supply = kernels.interceptor.get() or _usual

    def watched(form: Form, device: kernels.Device) -> Any:
        if (kernel := supply(form, device)) is None:
            return None

        def run(*slots: Any) -> int:
            note(form, slots)
            return kernel(*slots)

        return run

    return kernels.intercepted(watched)
