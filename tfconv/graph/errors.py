"""The errors that tfconv raises. Each also derives from the fitting built-in."""


class Error(Exception):
    """The base of every tfconv error."""


class ArgumentError(Error, ValueError):
    """An argument has a value that makes no sense, or a feed is missing."""


class ArgumentTypeError(Error, TypeError):
    """An argument is the wrong kind of object."""


class ShapeError(Error, ValueError):
    """Shapes do not fit the op or each other."""


class DTypeError(Error, TypeError):
    """A dtype does not fit the op, or converting to it would lose more than rounding."""


class RangeError(DTypeError, ValueError):
    """A value lies outside the range of the dtype that it has to take."""


class OutOfMemoryError(Error, MemoryError):
    """The arrays that a run needs cannot fit in this machine's memory, or in its GPU's."""


class DeviceError(Error, RuntimeError):
    """There is no GPU that this process can use, or no worker in a cluster."""


class MissingExtraError(Error, ImportError):
    """A feature needs a library that tfconv does not install by default."""


class ClosedSessionError(Error, RuntimeError):
    """A session was used after `close`."""
