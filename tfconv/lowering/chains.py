"""Joining a depthwise convolution with the light ones around it, as all three are bound by memory.

An engine can then take a few rows at a time through the whole chain, inside its caches.
"""

from __future__ import annotations

import math

from tfconv.graph.dtypes import is_floating
from tfconv.lowering.bound import Chain, Convolve
from tfconv.lowering.flow import Flow
from tfconv.lowering.program import Instruction
from tfconv.ops.geometry import Geometry, Primitive

_MOST_LIGHT_TERMS = 64


def join_chains(flow: Flow) -> None:
    if sum(type(each.op) is Convolve for each in flow.instructions) < 2:
        return
    readers = flow.readers()

    def rule(flow: Flow, instruction: Instruction) -> int | None:
        op, (x, *others), outputs = instruction
        assert type(op) is Convolve
        producer = flow.op(x)
        if not isinstance(producer, Chain | Convolve) or readers[x] > 1 or not _overflows(flow, x):
            return None
        links = (*producer.links, op)
        if not _form_a_chain(links):
            return None
        joined = flow.emit(Chain(links), *flow.producers[x].inputs, *others)
        readers[joined] = readers[outputs.start]
        return joined

    flow.apply(rule, Convolve)


def _overflows(flow: Flow, slot: int) -> bool:
    """Whether it leaves the cores' own caches, and one sample is enough work to stand alone."""
    size = flow.specs[slot].nbytes
    return size > flow.cache_bytes and size / flow.shape(slot)[0] > flow.cache_bytes / 8


def _form_a_chain(links: tuple[Convolve, ...]) -> bool:
    if not all(link.convolution.primitive is Primitive.FORWARD for link in links):
        return False
    if not is_floating(links[0].convolution.dtype):
        return False
    geometries = [link.convolution.geometry for link in links]
    pattern = tuple(map(_role, geometries))
    return pattern in {
        *((first, "depthwise") for first in ("light", "pointwise")),
        *((first, "depthwise", "pointwise") for first in ("light", "pointwise")),
        ("depthwise", "pointwise"),
    }


def _role(geometry: Geometry) -> str | None:
    rows, (*taps, inputs, _) = geometry.axes[0], geometry.filter_shape
    # Every window must meet a row of the input.
    is_padded_lightly = all(0 <= pad < rows.reach for pad in (rows.before, rows.after))
    if geometry.channels_first or not (is_padded_lightly and geometry.flops and rows.extent):
        return None
    if geometry.groups > 1:
        return "depthwise" if inputs == geometry.out_channels == 1 else None
    if max(taps) == 1:
        return "pointwise"
    return "light" if math.prod(taps) * inputs <= _MOST_LIGHT_TERMS else None
