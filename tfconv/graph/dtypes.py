"""The kinds of dtype. NumPy takes ml_dtypes' bfloat16 for raw bytes, so ask here and not it."""

from __future__ import annotations

import numpy as np

BFLOAT16 = "bfloat16"


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.kind == "V" and dtype.type.__name__ == BFLOAT16


def kind_of(dtype: np.dtype) -> str:
    """As `dtype.kind`, with "f" for bfloat16."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def is_floating(dtype: np.dtype) -> bool:
    return kind_of(dtype) == "f"


def is_inexact(dtype: np.dtype) -> bool:
    return kind_of(dtype) in "fc"


def is_half(dtype: np.dtype) -> bool:
    """Whether it is float16 or bfloat16, which are computed as float32."""
    return dtype.itemsize == 2 and is_floating(dtype)


def is_common_float(dtype: np.dtype) -> bool:
    """Whether it is floating-point and no wider than float64."""
    return dtype.itemsize <= 8 and is_floating(dtype)


def accumulator_dtype(dtype: np.dtype) -> np.dtype:
    """What the NumPy evaluations sum in."""
    return np.promote_types(dtype, np.float64) if is_inexact(dtype) else dtype
