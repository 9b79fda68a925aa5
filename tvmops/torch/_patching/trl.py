"""The head that TRL's trainers share, and the divergence of its distillation."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import tvmops
from tvmops.errors import Error
from tvmops.torch._patching.layers import is_plain
from tvmops.torch._patching.replacements import Lease, Replacement, Unsupported, expect_parameters, is_leased, note

_SHARED = "trl.trainer.utils"
_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def _objection(*tensors: Any) -> str:
    for tensor in tensors:
        if not is_plain(tensor):
            return f"it is given a {type(tensor).__name__}"
        if hasattr(tensor, "ds_id"):
            return "DeepSpeed has partitioned the weight"
    return "" if tensors[0].is_cpu or tensors[0].is_cuda else f"the model is on {tensors[0].device.type}"


def _token_stats(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = _OUTPUTS[1:],
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
) -> Any:
    if support_ids is not None or score_ids is not None:
        return "the call has support_ids or score_ids"
    if reason := _objection(hidden, weight, bias, targets):
        return reason
    found = tvmops.linear_token_stats(
        hidden,
        weight,
        targets,
        bias=bias,
        logit_scale=logit_scale,
        softcap=final_logit_softcapping,
        temperature=temperature,
        ignore_index=None,
        outputs=tuple("argmax" if name == "is_top1" else name for name in ("log_probs", *outputs)),
    )
    is_top = found["argmax"] == targets if "argmax" in found else None
    return *(found[name].float() if name in found else None for name in _OUTPUTS[:-1]), is_top, None


def _divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float = 1.0,
    student_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_final_logit_softcapping: float | None = None,
) -> Any:
    if reason := _objection(student_hidden, student_weight, student_bias, teacher_hidden, teacher_weight, teacher_bias):
        return reason
    divergence, entropy = tvmops.linear_divergence(
        student_hidden,
        student_weight,
        teacher_hidden.detach(),
        teacher_weight.detach(),
        beta=beta,
        temperature=temperature,
        bias=student_bias,
        logit_scale=student_logit_scale,
        softcap=student_final_logit_softcapping,
        teacher_bias=None if teacher_bias is None else teacher_bias.detach(),
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_final_logit_softcapping,
        return_entropy=True,
    )
    return divergence.float(), entropy.float()


class _Function:
    """Stands for one of TRL's autograd functions. `ours` gives the results, or the reason for the original to run."""

    def __init__(self, token: str, original: Any, ours: Callable[..., Any]) -> None:
        self._token, self._original, self._ours = token, original, ours

    def apply(self, *arguments: Any) -> Any:
        try:
            results = self._ours(*arguments)
        except Error as error:
            results = f"tvmops refuses the call ({error})"
        note(self._token, results if isinstance(results, str) else "")
        return self._original.apply(*arguments) if isinstance(results, str) else results


def _install(module_name: str, name: str, ours: Callable[..., Any], own: Replacement) -> None:
    try:
        module = importlib.import_module(module_name)
        source = inspect.getsource(module)
    except (ImportError, OSError) as error:
        raise Unsupported(f"{module_name} cannot be read ({error})") from None
    original, compacts = getattr(module, name, None), getattr(module, "_use_triton", None)
    expect_parameters(getattr(original, "forward", None), name, " ".join(("ctx", *inspect.signature(ours).parameters)))
    if f"{name}.apply(" not in source:
        raise Unsupported(f"{module_name} does not call {name} in this version")
    own.set(module, name, _Function(own.token, original, ours))
    # Without Triton, TRL scores the ignored tokens too. That is all that this name decides, as long as it has one use.
    if compacts and source.count("_use_triton(") == source.count("compact = _use_triton(") == 1:

        def leaves_out_ignored(device: torch.device) -> bool:
            return bool(compacts(device) or (device.type in ("cpu", "cuda") and not torch.compiler.is_compiling()))

        own.set(module, "_use_triton", leaves_out_ignored)
    else:
        own.title += ", which still scores the ignored tokens in this version"


def is_patched() -> bool:
    """Whether a patch has replaced them, or has said why not."""
    return is_leased(_SHARED)


def patch() -> Iterator[Lease]:
    """Replace both."""
    for title, module, name, ours in (
        ("the head of TRL", _SHARED, "_ChunkedLogProbFunction", _token_stats),
        ("the divergence of TRL", "trl.trainer.distillation_trainer", "ChunkedDivergenceFunction", _divergence),
    ):
        yield Lease(module, title, functools.partial(_install, module, name, ours))
