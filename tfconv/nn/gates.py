"""An LSTM's weights, gradients or optimizer state, gate by gate."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfconv.graph.errors import ArgumentError
from tfconv.ops.recurrence import GATES, PEEPING

_DIRECTIONS = ("forward", "reverse")
_OF_LSTM = re.compile(r"(^|/)l\d+_(weights|recurrent_weights|bias|peepholes)(_\d+)?(/|$)")
_OF_GATE = re.compile(rf"(.*)/({'|'.join(_DIRECTIONS)})/({'|'.join(GATES)})", re.DOTALL)


def split_gates(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Each LSTM's entry becomes several, as in "l0_weights/reverse/forget". Others are kept.

    Matrices are [hidden, inputs]. All are views, and `join_gates` puts them together again.
    """
    split = {}
    for name, value in values.items():
        if not _has_gates(name, value):
            split[name] = value
            continue
        by_direction = np.moveaxis(value, 0, -1) if value.ndim == 4 else value
        for direction, arrays in zip(_DIRECTIONS, by_direction, strict=False):
            for gate, array in zip(PEEPING[len(arrays)], arrays, strict=True):
                split[f"{name}/{direction}/{GATES[gate]}"] = array
    return split


def _has_gates(name: Any, value: Any) -> bool:
    if not (isinstance(name, str) and (found := _OF_LSTM.search(name))):
        return False
    # [directions, gates, hidden], which in a matrix follow its inputs.
    shape = np.shape(value)[1:] if found[2].endswith("weights") else np.shape(value)
    return len(shape) == 3 and shape[0] <= len(_DIRECTIONS) and shape[1] in PEEPING


def join_gates(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """The inverse of `split_gates`. It needs all the gates of any variable that it has one of."""
    joined, parts = {}, dict[str, dict[tuple[int, int], Any]]()
    for key, value in values.items():
        if isinstance(key, str) and _OF_LSTM.search(key) and (found := _OF_GATE.fullmatch(key)):
            place = _DIRECTIONS.index(found[2]), GATES.index(found[3])
            parts.setdefault(found[1], {})[place] = value
        else:
            joined[key] = value
    for name, arrays in parts.items():
        directions = range(1 + max(direction for direction, _ in arrays))
        gates = PEEPING[3 if "peepholes" in name and (0, 2) not in arrays else 4]
        try:
            whole = np.array([[arrays[d, gate] for gate in gates] for d in directions])
        except (KeyError, ValueError):
            raise ArgumentError(
                f"join_gates: {name!r} lacks a gate, or their shapes differ"
            ) from None
        joined[name] = np.moveaxis(whole, -1, 0) if whole.ndim == 4 else whole
    return joined
