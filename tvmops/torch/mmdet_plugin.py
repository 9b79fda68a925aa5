"""Importing this makes mmdetection build our losses. In a configuration:

custom_imports = dict(imports=["tvmops.torch.mmdet_plugin"])
"""

from mmdet.models import losses as _originals
from mmdet.registry import MODELS as _MODELS

from tvmops.torch import mmdet as _ours

for _name in _ours.__all__:
    # Some heads ask whether their loss is an instance of the original, and choose its targets by that.
    _bases = getattr(_ours, _name), getattr(_originals, _name)
    globals()[_name] = type(_name, _bases, {"__module__": __name__, "__doc__": _bases[0].__doc__})
    _MODELS.register_module(module=globals()[_name], force=True)
