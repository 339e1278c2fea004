"""Which tiles a result is cut into."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import tfconv as tc
from tfconv.distributed.tiling import Tiling
from tfconv.graph.spec import known
from tfconv.graph.tensor import Tensor

# On each axis, where chunks start, and then its extent.
Edges = list[list[int]]


def edges_for(tiling: Tiling, arrays: Mapping[Tensor, Any], wanted: Tensor) -> Edges:
    """A result is cut at the same shares of its extents as its operands are.

    `wanted` is that result, or for a filter gradient, the dy whose tiles make its parts.
    """
    shares = {
        source: [[Fraction(cut, each[-1]) for cut in each[1:-1] if each[-1]] for each in edges]
        for source in tiling.sources
        for edges in [edges_of(arrays[source])]
    }
    for tensor, rule in tiling.rules.items():
        own = shares[tensor] = [list[Fraction]() for _ in range(tensor.ndim)]
        for operand, follows in rule.follows:
            for number, cuts in enumerate(shares.get(operand, ())):
                if (axis := follows[number]) is not None:
                    is_divisible = known(tensor.spec.shape)[axis] > 1
                    own[axis] = max(own[axis], cuts, key=len) if is_divisible else []
                elif cuts and not rule.merges and number < operand.ndim - 1:
                    raise tc.ArgumentError(
                        f"evaluate: {tensor.op.kind} ({tensor.name!r}) needs all of axis {number} "
                        f"of its operand {operand.spec}, which is split; rechunk the feed to one "
                        "chunk on that axis"
                    )
    found = zip(shares[tiling.result], known(wanted.spec.shape), strict=True)
    return [[0, *sorted({int(cut * n) for cut in cuts} - {0, n}), n] for cuts, n in found]


def edges_of(array: Any) -> Edges:
    return [[0, *itertools.accumulate(chunks)] for chunks in array.chunks]
