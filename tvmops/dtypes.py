"""Element types, by their NumPy names."""

import ml_dtypes
import numpy as np

HALVES = ("float16", "bfloat16")
FLOATS = ("float32", *HALVES, "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
ALL = (*FLOATS, *INTEGERS, "bool")

#: How a kernel is told an operand's type at run time. 0 stands for a constant, which has no memory.
CODE = {name: code for code, name in enumerate(ALL, start=1)}

NUMPY = {name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in ALL}
ITEMSIZE = {name: dtype.itemsize for name, dtype in NUMPY.items()}

#: The type that arithmetic on each float type is done in, unless the options call for float64.
PRECISION = {name: "float64" if name == "float64" else "float32" for name in FLOATS}
