"""Why a model cannot be loaded or saved, in any format."""

from tfconv.graph.errors import Error


class InvalidModelError(Error, ValueError):
    """The file is not a model of the format, is damaged, or breaks the format's rules."""


class UnsupportedError(Error, NotImplementedError):
    """The model or graph is valid, but uses something that the other side lacks."""


# What building an op raises when a damaged node has the wrong number, kind or range of operands or
# attributes. Neither format's own rules cover those.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
