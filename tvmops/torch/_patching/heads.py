"""The forward pass of a transformers model, which fuses its head with its loss while it trains with labels.

It replaces that of the model's class, and so is in no instance's state: copies, pickles and wrappers work as before.
"""

from __future__ import annotations

import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from tvmops.torch._patching import detr, layers
from tvmops.torch._patching.deferred import Run
from tvmops.torch._patching.replacements import ACTIVE, Lease, Replacement, Unsupported, note

_TOKEN, _INNER = "_tvmops_model", "_tvmops_forward"
_LOSSES = ("transformers.loss.loss_utils", "tvmops.torch.transformers")


def _hooks(module: nn.Module) -> list[Any]:
    kinds = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    return [hook for kind in kinds for hook in kind.values()]


def _layer_of(model: Any) -> tuple[Any, str]:
    """The layer that makes the logits, or else why there is none to fuse. It is looked for at every call."""
    head = model.get_output_embeddings()
    if head is None:
        return None, "it has no language-model head"
    if getattr(vars(model).get("_loss_function"), "__module__", _LOSSES[0]) not in _LOSSES:
        return None, "it has a loss_function of its own"
    if getattr(model, "_is_replica", False):
        return None, "it runs under DataParallel"
    # PEFT keeps a head that it trains whole inside a wrapper.
    inner = [
        one for one in head.modules() if isinstance(one, nn.Linear) and one.weight is getattr(head, "weight", None)
    ]
    layer = head if isinstance(head, nn.Linear) or not inner else inner[0]
    if not (layers.is_adopted(layer) or layers.is_linear(layer)) or "forward" in vars(layer):
        return None, f"its head is a {type(layer).__name__} with a forward of its own"
    others = [
        hook for hook in _hooks(layer) if not str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")
    ]
    if others or (layer is not head and _hooks(head)) or hasattr(layer.weight, "ds_id"):
        return None, "its head has hooks, which expect the logits"
    return layer, ""


def _forward(model: Any, inner: Callable[..., Any], labels: Any, arguments: Any, options: Any) -> Any:
    token = vars(model).get(_TOKEN)
    is_nested = getattr(layers.current, "run", None) is not None
    # With that option, TRL runs its own head.
    if token not in ACTIVE or not model.training or is_nested or options.get("fused_lm_head"):
        return inner(*arguments, **options)
    layer, reason = _layer_of(model) if labels is not None else (None, "it trains without being given its labels")
    if layer is not None and not layers.is_adopted(layer):
        if torch.compiler.is_compiling():
            layer, reason = None, "its head was exchanged between patching and compiling"
        else:
            layers.adopt(ACTIVE[token], layer)
    if layer is None:
        if labels is not None or torch.is_grad_enabled():
            note(token, reason)
        return inner(*arguments, **options)
    run = layers.current.run = Run(token, layer, ACTIVE[token].keeping > 0)
    try:
        outputs = inner(*arguments, **options)
    finally:
        layers.current.run = None
    outputs = run.settled(outputs)
    if not run.has_run:
        run.fall_back("its logits reach no cross-entropy" if run.has_deferred else "it never calls its head")
    return outputs


def _wrapper(original: Callable[..., Any], bind: Callable[[Any], Callable[..., Any]]) -> Callable[..., Any]:
    """A method like `original`, around the function that `bind` gives for a model."""
    signature = inspect.signature(original)
    names = list(signature.parameters)[1:]
    position = names.index("labels") if "labels" in names else sys.maxsize

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        labels = arguments[position] if position < len(arguments) else options.get("labels")
        return _forward(self, bind(self), labels, arguments, options)

    # Trainer and generate read the signature. Accelerate would follow __wrapped__, and take this wrapper off.
    functools.update_wrapper(forward, original)
    vars(forward).pop("__wrapped__")
    vars(forward)["__signature__"] = signature
    return forward


def _wrap_class(kind: Any, own: Replacement) -> None:
    original = kind.forward
    own.set(kind, "forward", _wrapper(original, lambda model: functools.partial(original, model)))


def _unmark(held: weakref.ref[nn.Module], wrapper: Any) -> None:
    if (model := held()) is not None:
        del vars(model)[_TOKEN]
        if wrapper and getattr(vars(model).get("forward"), "__func__", None) is wrapper:
            model.forward = vars(model).pop(_INNER)


def _mark(model: Any, own: Replacement) -> None:
    layer, reason = _layer_of(model)
    if model.get_output_embeddings() is None:
        raise Unsupported(reason)
    if layer is not None:
        layers.adopt(own, layer)
    wrapper = None
    # Accelerate and TRL give a model a forward of its own, which has bound that of the class before we replaced it.
    if "forward" in vars(model) and _INNER not in vars(model):
        wrapper = _wrapper(type(model).forward, lambda one: vars(one)[_INNER])
        # Accelerate needs this link to take its own wrapper off.
        vars(wrapper)["__wrapped__"] = getattr(model.forward, "__func__", model.forward)
        vars(model).update({_INNER: model.forward, "forward": types.MethodType(wrapper, model)})
    vars(model)[_TOKEN] = own.token
    own.undo.callback(_unmark, weakref.ref(model), wrapper)


def _outermost(module: nn.Module, kind: Any) -> Iterator[nn.Module]:
    if isinstance(module, kind):
        yield module
    else:
        yield from (model for child in module.children() for model in _outermost(child, kind))


def _refuse(_: Replacement) -> None:
    raise Unsupported("it holds no model of transformers")


def patch(module: nn.Module, keep_logits: bool, is_expected: bool) -> Iterator[Lease]:
    """Fuse the head of each transformers model in `module`. If one `is_expected`, its absence is reported."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    models = list(dict.fromkeys(_outermost(module, kind)))
    if is_expected and not models:
        yield Lease(weakref.ref(module), f"the head of {type(module).__name__}", _refuse)
    for model in (model for model in models if not detr.is_detector(model)):
        owner = next(one for one in type(model).__mro__ if "forward" in vars(one))
        yield Lease(owner, "", functools.partial(_wrap_class, owner))
        yield Lease(
            weakref.ref(model), f"the head of {type(model).__name__}", functools.partial(_mark, model), keep_logits
        )
