"""The exceptions that tvmops raises. Only their common base, `Error`, is public."""


class Error(Exception):
    """Base of every exception that tvmops raises on purpose, but `MemoryError`."""


class BadValueError(Error, ValueError):
    """An argument has a value, shape or layout that the operator cannot take."""


class OutOfRangeError(BadValueError, IndexError):
    """A class label or an axis names something that is not there."""


class BadTypeError(Error, TypeError):
    """An argument has a type that the operator cannot take."""


class SetupError(Error, RuntimeError):
    """The machine lacks something that is needed to build or run a kernel."""


class NotFiniteError(Error, RuntimeError):
    """A result is NaN or infinite, and the caller has asked to be stopped then."""
