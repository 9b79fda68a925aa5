"""The clipping of transformers' ``Trainer``."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from typing import Any

from tvmops.errors import Error
from tvmops.torch import functional
from tvmops.torch._patching import trl
from tvmops.torch._patching.replacements import ACTIVE, Lease, Replacement, Unsupported, expect_parameters, note, warn


def _objection(trainer: Any, model: Any) -> str:
    """Why the gradients are not simply those of the model's parameters, if so."""
    accelerator = trainer.accelerator
    kind = accelerator.distributed_type.name
    if kind not in ("NO", "MULTI_CPU", "MULTI_GPU") and not getattr(accelerator, "is_fsdp2", False):
        return f"{kind} clips in its own way"
    if hasattr(trainer.optimizer, "clip_master_grads"):
        return "the optimiser clips in its own way"
    if getattr(trainer, "_has_mixed_mesh_grads", lambda _: False)(model):
        return "Trainer has its own rules for gradients on several meshes"
    return ""


def _is_of_trl(kind: type) -> bool:
    return kind.__module__.startswith("trl.")


def _install(own: Replacement) -> None:
    try:
        trainer = importlib.import_module("transformers.trainer").Trainer
    except ImportError as error:
        raise Unsupported(f"it cannot be imported ({error})") from None
    original, token = getattr(trainer, "_clip_grad_norm", None), own.token
    expect_parameters(original, "Trainer._clip_grad_norm", "self model")
    assert original
    late = "leaves the head of TRL, which the program has imported since; import trl first, or patch again"
    warn_of_trl = functools.cache(lambda: warn(late))

    @functools.wraps(original)
    def clip(self: Any, model: Any) -> Any:
        if token in ACTIVE and not trl.is_patched() and any(map(_is_of_trl, type(self).__mro__)):
            warn_of_trl()
        if reason := _objection(self, model) if token in ACTIVE else "the patch is undone":
            note(token, reason)
            return original(self, model)
        self.accelerator.unscale_gradients()
        try:
            norm = functional.clip_grad_norm_(list(model.parameters()), self.args.max_grad_norm)
        except Error as error:
            note(token, f"tvmops refuses the call ({error})")
        else:
            note(token)
            return norm
        # A loss scale must not be taken off twice.
        self.accelerator.unscale_gradients = lambda *_, **__: None
        try:
            return original(self, model)
        finally:
            del self.accelerator.unscale_gradients

    own.set(trainer, "_clip_grad_norm", clip)


def patch() -> Iterator[Lease]:
    """Replace it."""
    yield Lease(__name__, "the clipping of Trainer", _install)
