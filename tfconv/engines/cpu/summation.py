"""How long sums are blocked, so that rounding stays inside the promised bound.

Adding n terms in a row errs by at most n half-ulps of the sum of their magnitudes. The float32
bound for direct sums, 1e-5, is 167 half-ulps, to be shared by a block and the total of the blocks.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tfconv.engines.cpu.correlation import DOUBLE

BLOCK = 128
BUDGET = 164


class Summation(NamedTuple):
    block: int
    totals: np.dtype


def summation(terms: int, dtype: np.dtype) -> Summation:
    if terms <= BUDGET:
        return Summation(BUDGET, dtype)
    for block in (BLOCK, 96, 80):
        if block + -(-terms // block) <= BUDGET:
            return Summation(block, dtype)
    return Summation(BLOCK, DOUBLE)


def totals_for(blocks: int, dtype: np.dtype) -> np.dtype:
    """The dtype in which to add up this many blocks of BLOCK terms."""
    return dtype if BLOCK + blocks <= BUDGET else DOUBLE
