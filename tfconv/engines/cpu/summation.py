"""How long sums are blocked, so that rounding stays inside the promised bound.

Adding n terms in a row errs by at most n half-ulps of the sum of their magnitudes. The float32
bound for direct sums, 1e-5, is 167 half-ulps, to be shared by a block and the total of the blocks.
The default bound is ten times that, which allows longer blocks and keeps their totals in float32.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tfconv.engines.correlation import DOUBLE
from tfconv.engines.cpu.machine import Machine

BLOCK = 128
BUDGET = 164
DEFAULT_BUDGET = 1000


class Summation(NamedTuple):
    block: int
    totals: np.dtype


def widest(dtype: np.dtype) -> np.dtype:
    """For totals that take any number of terms. Integers have no rounding to keep out."""
    return DOUBLE if dtype.kind == "f" else dtype


def summation(terms: int, dtype: np.dtype) -> Summation:
    if terms <= BUDGET:
        return Summation(BUDGET, dtype)
    for block in (BLOCK, 96, 80):
        if block + -(-terms // block) <= BUDGET:
            return Summation(block, dtype)
    return Summation(BLOCK, widest(dtype))


def totals_for(blocks: int, dtype: np.dtype, block: int = BLOCK, budget: int = BUDGET) -> np.dtype:
    """The dtype in which to add up this many blocks."""
    return dtype if block + blocks <= budget else widest(dtype)


def default_block(machine: Machine, row_bytes: int) -> int:
    """Under the default bound: as many terms as keep a panel in half of the level-1 cache."""
    return min(max(machine.l1_bytes // 2 // row_bytes // 32 * 32, BLOCK), 2 * BLOCK)
