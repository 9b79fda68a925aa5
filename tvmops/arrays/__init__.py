"""How the arrays of NumPy, PyTorch and other libraries come in and go out, and the checks of all arguments."""
