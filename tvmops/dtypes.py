"""Element types, by their NumPy names."""

from typing import Any

import numpy as np

HALVES = ("float16", "bfloat16")
FLOATS = ("float32", *HALVES, "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
ALL = (*FLOATS, *INTEGERS, "bool")

#: How a kernel is told an operand's type at run time. 0 stands for a constant, which has no memory.
CODE = {name: code for code, name in enumerate(ALL, start=1)}


class _NumpyTypes(dict[str, np.dtype[Any]]):
    """It finds bfloat16 when that is first asked for, since importing ``ml_dtypes`` can take most of a second."""

    def __missing__(self, name: str) -> np.dtype[Any]:
        if name != "bfloat16":
            raise KeyError(name)
        import ml_dtypes

        return self.setdefault(name, np.dtype(ml_dtypes.bfloat16))


NUMPY = _NumpyTypes({name: np.dtype(name) for name in ALL if name != "bfloat16"})
ITEMSIZE = {name: 2 if name in HALVES else NUMPY[name].itemsize for name in ALL}

#: The type that arithmetic on each float type is done in, unless the options call for float64.
PRECISION = {name: "float64" if name == "float64" else "float32" for name in FLOATS}
