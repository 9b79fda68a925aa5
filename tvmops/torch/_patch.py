"""`patch`: tvmops in an existing program, in one line."""

from __future__ import annotations

from types import TracebackType
from typing import TYPE_CHECKING, Self

import torch

from tvmops.arrays import validate

if TYPE_CHECKING:
    from tvmops.torch._patching.replacements import Lease


class Patch:
    """What `patch` has done. Printed, it says what was replaced, what was left and why, and how often each has run."""

    def __init__(self, leases: list[Lease]) -> None:
        self._leases, self._is_undone = leases, False

    def undo(self) -> None:
        """Put the originals back, but for those that another `Patch` still replaces."""
        if not self._is_undone:
            self._is_undone = True
            for lease in reversed(self._leases):
                lease.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.undo()

    def __repr__(self) -> str:
        replaced = [lease.replacement for lease in self._leases]
        lines = [f"  {line}" for one in replaced if not one.is_idle for line in one.report()]
        if idle := [one.title for one in replaced if one.is_idle]:
            lines.append(f"  replaced, and not used so far: {', '.join(idle)}")
        return "\n".join([f"tvmops patch{', undone' * self._is_undone}:", *(lines or ["  nothing to replace"])])


def patch(*models: torch.nn.Module, keep_logits: bool = False, linear: bool = False) -> Patch:
    """Make `models`, and those of transformers, TRL, torchvision and mmdetection that are imported, run on tvmops.

    A detector gets our losses. While a language model trains with labels, its loss is computed without the logits,
    which `keep_logits` brings back. With `linear`, the models' half-type ``nn.Linear`` layers on a CPU use our matrix
    product. A call that is not supported goes to the original, and one warning says why.

    >>> layer = torch.nn.Linear(3, 2, dtype=torch.bfloat16)
    >>> with patch(layer, linear=True) as patched:
    ...     _ = layer(torch.ones(3, dtype=torch.bfloat16))
    >>> "the linear layers of Linear: ran 1 time" in str(patched)
    True
    """
    for model in models:
        if not isinstance(model, torch.nn.Module):
            raise validate.bad_type("patch", "a model", f"is a {type(model).__name__}", "a torch.nn.Module")
    keep_logits, linear = validate.flag("patch", "keep_logits", keep_logits), validate.flag("patch", "linear", linear)
    # It imports Dynamo, which takes seconds.
    from tvmops.torch._patching import leases

    return Patch(leases(models, keep_logits, linear))
