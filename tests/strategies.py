"""Hypothesis strategies for convolutions."""

import attrs
from hypothesis import strategies as st

from tests.oracle import Layer

DTYPES = ("float32", "float64", "float16")

# Sizes shrink with the rank so that every example takes the oracle a few milliseconds.
_LARGEST_EXTENT = {1: 70, 2: 20, 3: 9, 4: 5}
_MOST_TAPS = {1: 9, 2: 5, 3: 3, 4: 3}

# Around the vector widths, where kernels change from whole to masked loads.
_CHANNELS = st.integers(1, 5) | st.sampled_from([7, 8, 9, 15, 16, 17, 31, 33])
_PADS = st.tuples(st.integers(0, 4), st.integers(0, 4))


@st.composite
def _channel_layouts(draw, rank):
    kind = draw(st.sampled_from(["dense", "grouped", "depthwise"]))
    if kind == "depthwise":
        multiplier = draw(st.integers(1, 3))
        return {"groups": draw(_CHANNELS), "out_channels": multiplier, "depthwise": rank == 2}
    return {
        "groups": draw(st.integers(2, 4)) if kind == "grouped" else 1,
        "in_channels": draw(_CHANNELS),
        "out_channels": draw(_CHANNELS),
    }


@st.composite
def layers(draw, ranks=(2, 1, 3, 4), dtypes=DTYPES, empty=False):
    """Small valid layers of every kind. With `empty`, the input or the output has no cells."""
    rank = draw(st.sampled_from(ranks))

    def per_axis(values):
        return st.tuples(*[values] * rank)

    # Unit steps on every axis are the usual case, and have their own kernels.
    steps = per_axis(st.just(1)) | per_axis(st.integers(1, 3))
    layer = Layer(
        extents=draw(per_axis(st.integers(1, _LARGEST_EXTENT[rank]))),
        taps=draw(per_axis(st.integers(1, _MOST_TAPS[rank]))),
        batch=draw(st.integers(1, 3)),
        strides=draw(steps),
        dilations=draw(steps),
        padding=draw(st.sampled_from(["SAME", "VALID", "CAUSAL", "FULL", draw(per_axis(_PADS))])),
        channels_first=draw(st.booleans()),
        dtype=draw(st.sampled_from(dtypes)),
        **draw(_channel_layouts(rank)),
    )
    for axis in range(rank):
        layer = _widened(layer, axis, positions=1)
    if not empty:
        return layer
    axis = draw(st.sampled_from([None, *range(rank)]))
    if axis is None:
        return attrs.evolve(layer, batch=0)
    return _widened(_with_extent(layer, axis, 0), axis, positions=0)


def _with_extent(layer, axis, extent):
    return attrs.evolve(layer, extents=(*layer.extents[:axis], extent, *layer.extents[axis + 1 :]))


def _widened(layer, axis, positions):
    """The layer with one axis grown until its output has at least this many positions."""
    while layer.positions[axis] < positions:
        layer = _with_extent(layer, axis, layer.extents[axis] + 1)
    return layer
