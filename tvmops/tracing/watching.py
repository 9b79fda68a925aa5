"""Watch the kernels of calls, which otherwise run as they would have, and find out whether Dynamo watches."""

from __future__ import annotations

import contextvars
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from tvmops.formats.spec import Form, Kernel
from tvmops.runtime import kernels, older_bundles


def is_watched_by_dynamo() -> bool:
    """Whether ``torch.compile`` traces this code, or would trace the functions that it calls."""
    if "torch._dynamo" not in sys.modules:
        return False
    torch = sys.modules["torch"]
    return bool(torch.compiler.is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback())


def _usual(form: Form, device: kernels.Device) -> Kernel | None:
    # A new context has no interceptor.
    if older_bundles.is_optional(form, device) and not contextvars.Context().run(
        older_bundles.is_at_hand, form, device
    ):
        return None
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
