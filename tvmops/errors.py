"""The exceptions that tvmops raises. Only their common base, `Error`, is public."""


class Error(Exception):
    """Base of every exception that tvmops raises on purpose, but `MemoryError`."""


class BadValueError(Error, ValueError):
    """An argument has a value, shape or layout that the operator cannot take."""


class OutOfRangeError(BadValueError, IndexError):
    """A class label or an axis names something that is not there."""


class BadTypeError(Error, TypeError):
    """An argument has a type that the operator cannot take."""


class FormulaError(Error, TypeError, ValueError):
    """A user's formula does something that no kernel can."""


class SetupError(Error, RuntimeError):
    """The machine lacks something that is needed to build or run a kernel."""


class NotFiniteError(Error, RuntimeError):
    """A result is NaN or infinite, and the caller has asked to be stopped then."""


_JOINED: dict[tuple[type[Error], type[Exception]], type[Error]] = {}


def _joined(own: type[Error], other: type[Exception]) -> type[Error]:
    # The class has no name in this module, so a pickle holds its two bases.
    members = {"__module__": __name__, "__reduce__": lambda self: (also, (own(*self.args), other))}
    return _JOINED.get((own, other)) or _JOINED.setdefault((own, other), type(own.__name__, (own, other), members))


def also(error: Error, *others: type[Exception]) -> Error:
    """`error`, in a class that is each of `others` too."""
    for other in others:
        if not isinstance(error, other):
            error = _joined(type(error), other)(*error.args)
    return error
