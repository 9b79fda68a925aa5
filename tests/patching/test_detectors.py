"""`patch` and the plug-in on real detectors: the stock step, with our losses in it."""

import copy
import pickle
import re
import sys
import warnings

import pytest
import torch

import detectors
import tvmops
from detector_models import assert_same_step, mmdet_config, mmdet_file, of_mmdet, of_torchvision, of_transformers, step
from helpers import ROOT, python, require_module
from tvmops.tracing import watching

pytestmark = pytest.mark.slow
for package in ("mmdet", "transformers"):
    require_module(package, imported=False)
PLAIN = "the L1 losses and cross-entropies of torchvision's detectors"


def ran(patched):
    return set(re.findall(r"replaced (?:\w+'s? )?(.*): ran [1-9]", str(patched)))


def assert_patched(model, losses, expected):
    stock, launched = step(model, losses), []
    with warnings.catch_warnings(), watching.launches(lambda form, _: launched.append(form)):
        warnings.filterwarnings("error", "tvmops")
        with tvmops.torch.patch(model) as patched:
            got = step(model, losses)
        assert ran(patched) == expected
        assert len({form.entry.operator for form in launched} - {"layout"}) >= len(expected)
        launched.clear()
        assert torch.equal(step(model, losses)[0], stock[0])
        assert not launched
    assert_same_step(got, stock)


@pytest.mark.parametrize(
    ("name", "box_loss", "expected"),
    [
        ("RetinaNet", None, {"sigmoid_focal_loss", PLAIN}),
        ("RetinaNet", "ciou", {"sigmoid_focal_loss", "complete_box_iou_loss"}),
        ("FCOS", None, {"sigmoid_focal_loss", "generalized_box_iou_loss", PLAIN}),
        ("SSD", None, {PLAIN}),
    ],
)
def test_torchvision(name, box_loss, expected):
    assert_patched(*of_torchvision(name, box_loss), expected)


def test_the_losses_of_torchvision_s_r_cnn():
    heads, labels = detectors.torchvision().models.detection.roi_heads, [torch.tensor([0, 2, 1])]
    arguments = torch.randn(3, 3), torch.randn(3, 12), labels, [torch.randn(3, 4)]
    expected, stock = heads.fastrcnn_loss(*arguments), torch.nn.functional.cross_entropy
    with tvmops.torch.patch() as patched:
        torch.testing.assert_close(heads.fastrcnn_loss(*arguments), expected, rtol=1e-5, atol=0)
        assert torch.nn.functional.cross_entropy is stock
    assert f"{PLAIN}: ran 2 times" in str(patched)
    assert heads.F is torch.nn.functional


@pytest.mark.filterwarnings("ignore:.*(jit.script|always returns)")
def test_a_patched_detector_still_scripts_and_pickles():
    model, losses = of_torchvision("FCOS")
    # Its compiled operator is absent, and only predictions need it.
    with torch.library._scoped_library("torchvision", "FRAGMENT") as library, tvmops.torch.patch(model) as patched:
        if not hasattr(torch.ops.torchvision, "nms"):
            library.define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
        torch.testing.assert_close(losses(torch.jit.script(model))[0], losses(), rtol=1e-5, atol=0)
        assert b"tvmops" not in pickle.dumps((model.head, detectors.torchvision().ops.sigmoid_focal_loss))
    assert "sigmoid_focal_loss: ran 1 time\n" in str(patched)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("DeformableDetrForObjectDetection", {"sigmoid_focal_loss", "loss_boxes"}),
        ("DetrForSegmentation", {"sigmoid_focal_loss", "dice_loss", "loss_boxes"}),
    ],
)
def test_transformers(name, expected):
    assert_patched(*of_transformers(name), expected)


def test_each_binding_in_transformers_keeps_its_own_meaning():
    names = ("for_object_detection", "deformable_detr", "rt_detr", "lw_detr", "grounding_dino")
    modules = [require_module(f"transformers.loss.loss_{name}") for name in names]
    arguments = torch.randn(2, 7, 3), torch.rand(2, 7, 3), torch.tensor([3.0]), -1, 1.5
    expected = [module.sigmoid_focal_loss(*arguments) for module in modules]
    with tvmops.torch.patch() as patched:
        got = [module.sigmoid_focal_loss(*arguments) for module in modules]
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=0)
    assert "sigmoid_focal_loss: ran 5 times" in str(patched)


def test_a_loss_that_has_changed_in_transformers_is_left(monkeypatch):
    module = require_module("transformers.loss.loss_for_object_detection")
    exec("def dice_loss(inputs, targets, num_boxes): return inputs.sum()", scope := {"__name__": module.__name__})
    monkeypatch.setattr(module, "dice_loss", scope["dice_loss"])
    with pytest.warns(RuntimeWarning, match="dice_loss gives other values"), tvmops.torch.patch():
        assert module.dice_loss is scope["dice_loss"]


GFL, TOOD = "gfl/gfl_r50_fpn_1x_coco", "tood/tood_r50_fpn_1x_coco"


@pytest.mark.parametrize(
    ("name", "epoch", "expected"),
    [
        ("retinanet/retinanet_r50_fpn_1x_coco", 0, "Focal L1"),
        ("atss/atss_r50_fpn_1x_coco", 0, "Focal GIoU CrossEntropy"),
        (GFL, 0, "QualityFocal DistributionFocal GIoU"),
        (TOOD, 0, "Focal GIoU"),
        (TOOD, 5, "QualityFocal GIoU"),
        ("yolox/yolox_nano_8xb8-300e_coco", 0, "CrossEntropy IoU L1"),
    ],
)
def test_mmdetection(name, epoch, expected):
    assert_patched(*of_mmdet(mmdet_config(name), epoch), {f"{loss}Loss" for loss in expected.split()})


def test_what_the_registry_builds_later_is_patched_too_and_saves_without_tvmops():
    losses, x = detectors.mmdet_losses(), torch.ones(2, 4, requires_grad=True)
    with tvmops.torch.patch():
        loss = sys.modules["mmdet.registry"].MODELS.build({"type": "SmoothL1Loss"})
        assert type(loss) is losses.SmoothL1Loss
        assert "Tvmops" in copy.deepcopy(loss)(x, 3 * x.detach()).grad_fn.name()
        assert b"tvmops" not in pickle.dumps(loss)
        compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
        assert compiled(x, 3 * x.detach()) == 1.5
    assert "Tvmops" not in loss(x, 3 * x.detach()).grad_fn.name()


def test_what_tvmops_cannot_take_goes_to_the_original_with_one_warning():
    losses, x = detectors.mmdet_losses(), torch.ones(2, 4, requires_grad=True)
    model = torch.nn.ModuleList([losses.L1Loss(), losses.CrossEntropyLoss(), losses.SeesawLoss()])
    model[1].cls_criterion = lambda *_, **__: torch.tensor(7.0)
    with pytest.warns(RuntimeWarning) as caught, tvmops.torch.patch(model) as patched:
        for _ in range(2):
            assert (model[0](x, 0 * x, weight=2 * x), model[1](x, x)) == (2, 7)
    reasons = (
        "SeesawLoss, as tvmops has no replacement",
        "sample_weight requires a gradient",
        "cls_criterion of its own",
    )
    assert len(caught) == len(reasons)
    assert all(
        reason in str(one.message) and reason in str(patched) for reason, one in zip(reasons, caught, strict=True)
    )


def test_the_manual_s_line_in_a_configuration(tmp_path):
    """In a new process, as the plug-in cannot be undone."""
    (line,) = re.findall(r"^custom_imports = .*", (ROOT / "docs" / "detectors.md").read_text(), re.MULTILINE)
    (tmp_path / "ours.py").write_text(f"_base_ = {str(mmdet_file(GFL))!r}\n{line}\n")
    python(
        f"""
        import sys, pickle, detectors, mmengine
        from detector_models import *
        from tvmops.tracing import watching
        with detectors.without_extensions():
            config = mmengine.Config.fromfile({str(tmp_path / "ours.py")!r})
        config.model.backbone.init_cfg = None
        model, losses = of_mmdet(config)
        launched = set()
        with watching.launches(lambda form, _: launched.add(form.entry.operator)):
            got = step(model, losses)
        assert launched >= {{"quality_focal_loss", "distribution_focal_loss", "mmdet_box_loss"}}
        for name in ("loss_cls", "loss_dfl", "loss_bbox"):
            ours, options = getattr(model.bbox_head, name), dict(config.model.bbox_head[name])
            original = getattr(detectors.mmdet_losses(), options.pop("type"))
            assert isinstance(pickle.loads(pickle.dumps(ours)), original)
            setattr(model.bbox_head, name, original(**options))
        assert_same_step(got, step(model, losses))
        """,
        PYTHONPATH=f"{ROOT / 'tests'}:{ROOT / 'tools'}",
    )
