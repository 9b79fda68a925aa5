"""Count the configurations of mmdetection whose losses all have a drop-in that gives the original's results.

python tools/count_configs.py [FOLDER]...
"""

import ast
import collections
import functools
import importlib
import inspect
import sys
import warnings
from pathlib import Path

import torch
from mmengine import Config

import detectors
import tvmops.torch

ORIGINALS = detectors.mmdet_losses()
ROWS, CLASSES = 64, 5


def component(kind):
    """The class that a configuration's ``type`` names, if mmdetection has it."""
    registry = importlib.import_module("mmdet.registry").MODELS
    return registry.module_dict.get(kind.removeprefix("mmdet.")) if isinstance(kind, str) else kind


def defaults_of(kind, given):
    """The losses that a component builds where its configuration names none."""
    found = {}
    for base in kind.__mro__:
        parameters = inspect.signature(base.__init__).parameters.values()
        found = {one.name: one.default for one in parameters if "loss" in one.name} | found
        if not any(one.kind is one.VAR_KEYWORD for one in parameters):
            break
    return [default for name, default in found.items() if name not in given]


def losses_in(part):
    """The class and the options of each loss in a part of a model's configuration."""
    if isinstance(part, list | tuple):
        yield from (loss for one in part for loss in losses_in(one))
    if not isinstance(part, dict):
        return
    kind = component(part.get("type"))
    if inspect.isclass(kind) and kind.__module__.startswith(ORIGINALS.__name__):
        yield kind.__name__, repr({name: value for name, value in part.items() if name != "type"})
        return
    yield from losses_in([*part.values(), *(defaults_of(kind, part) if inspect.isclass(kind) else ())])


def arguments(name, loss):
    """A prediction, its target and a weight, as a head would give them to this loss."""
    classes = len(getattr(loss, "class_weight", None) or range(CLASSES))
    x, labels, weight = torch.randn(ROWS, classes), torch.randint(classes, (ROWS,)), torch.rand(ROWS)
    x = x.sigmoid() if getattr(loss, "activated", False) or not getattr(loss, "activate", True) else x
    if "IoU" in name:
        return *(torch.rand(2, ROWS, 4) + torch.tensor([0, 0, 1, 1])), weight
    if getattr(loss, "use_mask", False):
        return torch.randn(ROWS, classes, 7, 7), torch.rand(ROWS, 7, 7), labels
    targets = {
        **dict.fromkeys(("FocalLoss", "CrossEntropyLoss"), labels),
        "QualityFocalLoss": (labels, torch.rand(ROWS)),
        "DistributionFocalLoss": (classes - 1) * torch.rand(ROWS),
    }
    is_by_row = name in targets or name == "DiceLoss"
    return x, targets.get(name, torch.rand_like(x).round()), weight if is_by_row else torch.rand_like(x)


@functools.cache
def fault(name, options):
    """Why the loss with these options is not covered, or "" if it is."""
    if name not in tvmops.torch.mmdet.__all__:
        return f"{name}: no drop-in"
    torch.manual_seed(0)
    options = ast.literal_eval(options)
    if "bg_cls_weight" in options:
        # DETR's head makes one list of these two before it builds the loss.
        options["class_weight"] = [options["class_weight"]] * (CLASSES - 1) + [options.pop("bg_cls_weight")]
    original = getattr(ORIGINALS, name)(**options)
    x, *others = arguments(name, original)
    results = []
    try:
        for loss in (getattr(tvmops.torch.mmdet, name)(**options), original):
            value = loss(x.requires_grad_(), *others)
            results.append((value, *torch.autograd.grad(value.sum(), x)))
    except tvmops.Error as error:
        return f"{name}: {error}"
    pairs = zip(*results, strict=True)
    is_alike = all((ours - theirs).abs().max() <= 1e-5 * theirs.abs().max() for ours, theirs in pairs)
    return "" if is_alike else f"{name}: other results with {options}"


def count(folders=()):
    """For each configuration that names a loss: the faults of its losses. Then the files that could not be read."""
    root, found, unread = Path(ORIGINALS.__file__).parents[2] / ".mim" / "configs", {}, []
    for path in sorted(path for folder in folders or [""] for path in (root / folder).rglob("*.py")):
        try:
            model = Config.fromfile(path, import_custom_modules=False).to_dict().get("model")
        except Exception as error:
            unread.append(f"{path.relative_to(root)}: {error!r:.100}")
            continue
        if "_base_" not in path.parts and (losses := set(losses_in(model))):
            found[path.relative_to(root)] = {fault(*loss) for loss in losses} - {""}
    return found, unread


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    configs, unread = count(sys.argv[1:])
    covered = sum(not faults for faults in configs.values())
    for text, number in collections.Counter(one for faults in configs.values() for one in faults).most_common():
        print(f"{number:4}  {text}")
    print(*(f"not read: {one}" for one in unread), sep="\n")
    print(f"{covered} of {len(configs)} configurations are covered whole: {covered / len(configs):.1%}")
    print(f"{fault.cache_info().currsize} losses with different options were met")
