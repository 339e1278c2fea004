"""Scalar expressions: what a chain of elementwise ops computes for one cell."""

from __future__ import annotations

from typing import NamedTuple

import attrs
import numpy as np

from tfconv.graph.dtypes import is_common_float

# The functions that may be fused, by their number of arguments. All have NumPy's meaning, so
# maximum and minimum pass a NaN on, and so does relu. `cast` converts to its term's dtype.
FUSIBLE = {
    **dict.fromkeys(("negative", "abs", "sign", "floor", "ceil", "sqrt", "exp", "log", "log1p"), 1),
    **dict.fromkeys(("relu", "relu6", "sigmoid", "tanh", "erf", "erfc"), 1),
    **dict.fromkeys(("logical_not", "cast"), 1),
    **dict.fromkeys(("add", "subtract", "multiply", "divide", "maximum", "minimum"), 2),
    **dict.fromkeys(("less", "less_equal", "equal", "not_equal", "logical_and", "logical_or"), 2),
    "where": 3,
}


def is_fusible_dtype(dtype: np.dtype) -> bool:
    return dtype.kind == "b" or is_common_float(dtype)


class Term(NamedTuple):
    function: str
    # Values are numbered: first the expression's inputs, then its terms.
    arguments: tuple[int, ...]
    dtype: np.dtype


@attrs.frozen(cache_hash=True)
class Expression:
    """It holds no numbers: a scalar is an input like any other."""

    inputs: tuple[np.dtype, ...]
    terms: tuple[Term, ...]
    results: tuple[int, ...]

    def dtype_of(self, value: int) -> np.dtype:
        count = len(self.inputs)
        return self.inputs[value] if value < count else self.terms[value - count].dtype
