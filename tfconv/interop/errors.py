"""Why a model cannot be loaded or saved, in any format."""

from tfconv.graph.errors import Error


class InvalidModelError(Error, ValueError):
    """The file is not a model of the format, is damaged, or breaks the format's rules."""


class UnsupportedError(Error, NotImplementedError):
    """The model or graph is valid, but uses something that the other side lacks."""
