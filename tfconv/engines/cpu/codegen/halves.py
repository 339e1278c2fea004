"""Converting between singles and the bits of float16 and bfloat16."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from tfconv.engines.cpu.codegen.values import Vec

_HALF, _SINGLE, _INT16, _INT32 = map(np.dtype, ("float16", "float32", "int16", "int32"))
_REBIAS = (127 - 15) << 23  # the difference between the exponent fields of single and half


def widened(bits: Vec, dtype: np.dtype) -> Vec:
    if dtype != _HALF:  # a bfloat16 is the upper half of a single
        return (bits.astype(_INT32) << 16).view(_SINGLE)
    if bits.emitter.machine.converts_half:
        return bits.view(_HALF).astype(_SINGLE)
    return _widen_half(bits)


def narrowed(single: Vec, dtype: np.dtype) -> Vec:
    """Rounded to the nearest, and in a tie to the even one."""
    if dtype != _HALF:
        bits = single.view(_INT32)
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        return (single.is_nan().select(bits | 0x400000, rounded) >> 16).astype(_INT16)
    if single.emitter.machine.converts_half:
        return single.astype(_HALF).view(_INT16)
    return _narrow_to_half(single).astype(_INT16)


def _widen_half(half_bits: Vec) -> Vec:
    bits = half_bits.astype(_INT32)
    shifted = (bits & 0x7FFF) << 13
    finite = (shifted.view(_SINGLE) * 2.0**112).view(_INT32)  # also normalises a subnormal
    magnitude = (shifted < (0x7C00 << 13)).select(finite, shifted | 0x7F800000)
    return (magnitude | ((bits & 0x8000) << 16)).view(_SINGLE)


def _narrow_to_half(single: Vec) -> Vec:
    bits = single.magnitude()
    # Adding 0.5 leaves a subnormal half, correctly rounded, in the low bits.
    subnormal = (bits.view(_SINGLE) + 0.5).view(_INT32) - (126 << 23)
    to_even = (bits >> 13) & 1
    normal = (bits - _REBIAS + 0xFFF + to_even) >> 13
    infinity = single.emitter.vector([0x7C00] * single.lanes, _INT32)
    number = (bits < (_REBIAS + (1 << 23))).select(subnormal, normal.min(infinity))
    magnitude = (bits < 0x7F800001).select(number, infinity | 0x200)
    return magnitude | ((single.view(_INT32) >> 16) & 0x8000)
