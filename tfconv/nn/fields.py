"""The checked settings of layers and optimizers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs


def setting(check: Callable[[Any, str], Any], what: str, **options: Any) -> Any:
    """An attrs field that `check(value, what)` converts. A default of None allows None."""
    is_optional = options.get("default", attrs.NOTHING) is None

    def convert(value: Any) -> Any:
        return None if is_optional and value is None else check(value, what)

    return attrs.field(converter=convert, **options)
