"""Small detectors of torchvision, transformers and mmdetection. Each comes with a function that gives its losses."""

import functools
from pathlib import Path

import torch
import torch.nn.functional as F

import detectors

BOXES = [[[8.0, 6, 70, 60], [40, 50, 120, 110], [5, 70, 45, 120]], [[20, 30, 100, 90]]]
LABELS = [[1, 2, 0], [2]]
SIDE = 128


def images():
    return torch.rand(2, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(1))


def of_torchvision(name, box_loss=None):
    detection = detectors.torchvision().models.detection
    torch.manual_seed(0)
    if name == "SSD":
        backbone, anchors = torch.nn.Conv2d(3, 8, 16, 16), detection.anchor_utils.DefaultBoxGenerator([[2]])
        backbone.out_channels = [8]
        model = detection.ssd.SSD(backbone, anchors, (SIDE, SIDE), 3)
    else:
        levels = {"returned_layers": [2, 3, 4], "extra_blocks": detection.retinanet.LastLevelP6P7(256, 256)}
        backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None, **levels)
        model = getattr(detection, name)(backbone, 3, min_size=SIDE, max_size=SIDE)
    if box_loss:
        model.head.regression_head._loss_type = box_loss
    targets = [
        {"boxes": torch.tensor(b).float(), "labels": torch.tensor(c)} for b, c in zip(BOXES, LABELS, strict=True)
    ]
    return model.train(), lambda model=model: model(list(images()), targets)


def of_transformers(name):
    import transformers

    kind = getattr(transformers, name)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 16, 16], depths=[1] * 4, out_indices=[1, 2, 3, 4]
    )
    sizes = {"d_model": 128, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_layers": 1, "decoder_layers": 2}
    config = kind.config_class(backbone_config=backbone, num_queries=9, num_labels=3, auxiliary_loss=True, **sizes)
    torch.manual_seed(0)
    model, labels = kind(config), []
    for corners, classes in zip(map(torch.tensor, BOXES), LABELS, strict=True):
        boxes = torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], 1) / SIDE
        masks = (torch.rand(len(classes), SIDE, SIDE) < 0.3).float()
        labels.append({"class_labels": torch.tensor(classes), "boxes": boxes, "masks": masks})
    return model.train(), lambda model=model: {"loss": model(images(), labels=labels).loss}


def _sampled(features, offsets):
    """TOOD's deformable sampling, without mmcv's operator: each channel is read at its own offsets."""
    count, channels, height, width = features.shape
    dy, dx = offsets.reshape(count * channels, 2, height, width).unbind(1)
    x, y = torch.arange(width) + dx, torch.arange(height)[:, None] + dy
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
    return F.grid_sample(features.reshape(-1, 1, height, width), grid, align_corners=False).view_as(features)


def mmdet_file(name):
    return Path(detectors.mmdet_losses().__file__).parents[2] / ".mim" / "configs" / f"{name}.py"


def mmdet_config(name):
    """One that mmdetection ships, with a small backbone."""
    from mmengine import Config

    config = Config.fromfile(mmdet_file(name))
    model = config.model
    if model.backbone.type == "ResNet":
        model.backbone.update(depth=18, init_cfg=None)
        model.neck.in_channels = [64, 128, 256, 512]
    return config


def of_mmdet(config, epoch=0):
    from mmdet.registry import MODELS
    from mmdet.structures import DetDataSample
    from mmengine import MessageHub
    from mmengine.registry import init_default_scope
    from mmengine.structures import InstanceData

    init_default_scope("mmdet")
    torch.manual_seed(0)
    model = MODELS.build(config.model)
    model.bbox_head.init_weights()
    vars(model.bbox_head).update(use_l1=True, deform_sampling=_sampled)
    MessageHub.get_current_instance().update_info("epoch", epoch)

    def sample(boxes, labels):
        truth = InstanceData(bboxes=torch.tensor(boxes).float(), labels=torch.tensor(labels))
        shapes = dict.fromkeys(("img_shape", "pad_shape", "batch_input_shape"), (SIDE, SIDE))
        return DetDataSample(gt_instances=truth, metainfo=shapes)

    return model.train(), functools.partial(model.loss, images(), list(map(sample, BOXES, LABELS)))


def step(model, losses):
    """The losses of a training step, and the gradients of their sum."""
    torch.manual_seed(0)
    found = torch.stack([(sum(one) if isinstance(one, list) else one).sum() for one in losses().values()])
    gradients = torch.autograd.grad(found.sum(), [p for p in model.parameters() if p.requires_grad], allow_unused=True)
    return found.detach(), [one for one in gradients if one is not None]


def assert_same_step(got, expected):
    """Each loss, and each gradient by its norm. One that cancels to nothing is held to a thousandth of the largest."""
    torch.testing.assert_close(got[0], expected[0], rtol=1e-5, atol=0)
    least = 1e-3 * max(one.norm() for one in expected[1])
    assert least > 0
    for mine, wanted in zip(got[1], expected[1], strict=True):
        assert (mine - wanted).norm() <= 1e-5 * max(wanted.norm(), least)
