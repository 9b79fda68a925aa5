"""What calls do with a bundle that was built before one of their kernels existed.

Such a deployment may have no compiler, so each call must keep a way that needs only the kernels of that release. All
those ways begin here.
"""

from __future__ import annotations

from tvmops.errors import SetupError
from tvmops.runtime import bundles, kernels, llvm
from tvmops.runtime.spec import Form, Kernel


def _is_at_hand(form: Form) -> bool:
    """Whether the host's kernel is in a bundle, or else no bundle is loaded and it can be built."""
    if bundles.active() and not bundles.find(form, "llvm", llvm.CPU.archs):
        return False
    try:
        kernels.usual(form, llvm.CPU)
    except SetupError:
        return False
    return True


def host_copy(form: Form) -> Kernel | None:
    """The kernel that copies between layouts on the host. Bundles of 0.1.0 lack it, and there NumPy copies."""
    key = (form.entry, llvm.CPU, *form[1:])
    if not (key in kernels.loaded or kernels.interceptor.get()) and (key in kernels.missing or not _is_at_hand(form)):
        kernels.missing.add(key)
        return None
    return kernels.kernel(form.entry, llvm.CPU, *form[1:])
