"""Where a benchmark's arrays are made: in NumPy, or on a device by PyTorch."""

from __future__ import annotations

from typing import Any

import numpy as np

from tvmops.checks import suite


def type_of(values: Any) -> str:
    """The name of the type of an array or a tensor."""
    return str(values.dtype).removeprefix("torch.")


class OnHost:
    """NumPy arrays."""

    def __init__(self) -> None:
        self.random: Any = np.random.default_rng(0)

    def stored(self, values: Any, dtype: str) -> Any:
        """`values`, rounded to `dtype`."""
        return values if isinstance(values, np.ndarray) and type_of(values) == dtype else suite.stored(values, dtype)


class _TensorRandom:
    """The methods of NumPy's generator that benchmarks use. Real numbers always come in float32."""

    def __init__(self, device: str) -> None:
        import torch

        # A tensor on "meta" has only a shape and a type.
        generator = None if device == "meta" else torch.Generator(device).manual_seed(0)
        self._torch, self._options = torch, {"device": device, "generator": generator}

    def standard_normal(self, shape: Any, dtype: Any = None) -> Any:
        return self._torch.randn(shape, **self._options)

    def random(self, shape: Any, dtype: Any = None) -> Any:
        return self._torch.rand(shape, **self._options)

    def uniform(self, low: float, high: float, shape: Any) -> Any:
        return low + (high - low) * self.random(shape)

    def integers(self, low: int, high: int, shape: Any) -> Any:
        return self._torch.randint(low, high, (shape,) if isinstance(shape, int) else shape, **self._options)


class OnDevice(OnHost):
    """Tensors. At a GPU's sizes, NumPy would take far longer to make them than the benchmark takes."""

    def __init__(self, device: str) -> None:
        self.random = _TensorRandom(device)

    def stored(self, values: Any, dtype: str) -> Any:
        import torch

        return values.to(getattr(torch, dtype))
