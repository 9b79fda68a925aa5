"""Import mmdetection and torchvision without their compiled operators, which no loss on a CPU calls."""

import contextlib
import importlib
import importlib.machinery
import sys
from pathlib import Path
from unittest import mock

#: Where the Makefile installs torchvision.
APART = Path(sys.prefix) / "apart"


@contextlib.contextmanager
def without_extensions():
    """mmcv-lite lacks its operators, and OpenCV needs a graphics library. Meanwhile, mmdetection can be imported."""
    names = [name for name in ("mmcv._ext", "cv2") if name not in sys.modules]
    sys.modules.update({name: mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None)) for name in names})
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]


def mmdet_losses():
    """``mmdet.models.losses``."""
    with without_extensions():
        return importlib.import_module("mmdet.models.losses")


def torchvision():
    """Where its library does not load, it cannot register the shapes of its operators, and is spared that."""
    if "torchvision" not in sys.modules:
        sys.modules["torchvision._meta_registrations"] = mock.MagicMock()
        with mock.patch.object(sys, "path", [*sys.path, str(APART)]):
            importlib.import_module("torchvision")
    return sys.modules["torchvision"]
