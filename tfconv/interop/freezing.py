"""The values that take the place of variables in an export."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tfconv.graph.errors import ArgumentError
from tfconv.graph.tensor import Node, Tensor
from tfconv.ops.state import Variable
from tfconv.session import Session, session_or_default


def frozen_values(
    nodes: Iterable[Node], session: Session | None, caller: str
) -> dict[Tensor, np.ndarray]:
    """Of the variables among `nodes`."""
    if not (variables := [node.output() for node in nodes if type(node.op) is Variable]):
        return {}
    if session is None:
        raise ArgumentError(
            f"{caller}: the graph has variables, such as {variables[0].name!r}, whose values "
            "live in a session; pass it as session="
        )
    return dict(zip(variables, session_or_default(session).read(variables), strict=True))
