"""Runs the oracle's layers through the public API and compares the two."""

import attrs
import numpy as np

import tfconv as tc
from tests import oracle
from tests.oracle import FILTER_GRADIENT, FORWARD, INPUT_GRADIENT, PRIMITIVES, Layer

# Large enough that Winograd or an FFT pays, and that the work is shared among threads.
LARGE_LAYERS = {
    "3x3": Layer((30, 29), (3, 3), 64, 64, batch=2),
    "3x3-channels-first": Layer((27, 34), (3, 3), 51, 45, batch=2, channels_first=True),
    "3x3-float64": Layer((30, 29), (3, 3), 48, 48, padding="VALID", dtype="float64"),
    "3x3-dilated": Layer((37, 38), (3, 3), 64, 64, dilations=(2, 2)),
    "5x5": Layer((33, 31), (5, 5), 48, 48),
    "7x7-strided": Layer((61, 58), (7, 7), 32, 32, strides=(2, 2)),
    "3x3x3": Layer((13, 14, 15), (3, 3, 3), 32, 32),
    "7-taps": Layer((900,), (7,), 64, 64, padding="CAUSAL"),
    "depthwise-13x13": Layer((60, 57), (13, 13), groups=8, depthwise=True),
    "long-signal": Layer((12_000,), (801,)),
    "large-kernel": Layer((130, 121), (27, 25)),
}


def builder_names(layer):
    """The most specific builder for each primitive."""
    if layer.rank > 3:
        names = ["conv", "conv_backprop_input", "conv_backprop_filter"]
    else:
        stem = "depthwiseConv2dNative" if layer.depthwise else f"conv{layer.rank}D"
        version = "V2" if layer.rank == 3 else ""
        names = [stem, f"{stem}BackpropInput{version}", f"{stem}BackpropFilter{version}"]
    return dict(zip(PRIMITIVES, names, strict=True))


def operand_keywords(layer, primitive, operands):
    """The operands that a primitive takes, by the names that TensorFlow gives them."""
    x, w, dy = operands
    return {
        FORWARD: {"input": x, "filter": w},
        INPUT_GRADIENT: {"input_sizes": list(layer.input_shape), "filter": w, "out_backprop": dy},
        FILTER_GRADIENT: {"input": x, "filter_sizes": list(layer.filter_shape), "out_backprop": dy},
    }[primitive]


def build(layer, primitive, operands):
    """The tensor for one primitive. The operands are x, w and dy, as arrays or tensors."""
    formats = tc.DataFormat
    return getattr(tc, builder_names(layer)[primitive])(
        **operand_keywords(layer, primitive, operands),
        padding=layer.padding,
        data_format=formats.CHANNEL_FIRST if layer.channels_first else formats.CHANNEL_LAST,
        strides=layer.strides,
        dilations=layer.dilations,
    )


def compute(session, layer, primitive, operands, constant_filter=True):
    """One primitive's result, with the data fed and the filter constant or fed too."""
    x, w, dy = (tc.placeholder(layer.dtype, array.shape) for array in operands)
    feeds = {x: operands.x, dy: operands.dy}
    if constant_filter:
        w = operands.w
    else:
        feeds[w] = operands.w
    return session.run(build(layer, primitive, (x, w, dy)), feeds)


def compute_all(session, layer, operands):
    """The forward result, the input gradient and the filter gradient."""
    return [compute(session, layer, primitive, operands) for primitive in PRIMITIVES]


def tolerance(dtype, algorithm):
    """The documented worst-case error, relative to `oracle.error_scale`."""
    if dtype == "float64":
        return 1e-12
    return 1e-5 if algorithm == "direct" else 1e-4


def assert_accurate(actual, layer, primitive, operands, algorithm):
    """Finite cells keep the local bound, and NaNs and infinities are where the oracle has them."""
    expected = oracle.exact(layer, primitive, operands)
    assert (actual.shape, actual.dtype) == (expected.shape, layer.dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite], err_msg=primitive)

    bound = tolerance(layer.dtype, algorithm) * oracle.error_scale(layer, primitive, operands)
    if layer.dtype == "float16":
        half = np.finfo("float16")
        spacing = np.maximum((np.abs(expected) + bound) * half.eps, half.smallest_subnormal)
        bound += spacing / 2  # The one rounding of the float32 sum.
    with np.errstate(invalid="ignore"):
        wrong = np.argwhere(finite & ~(np.abs(actual - expected) <= bound))
    if len(wrong):
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{primitive} of {layer}: {len(wrong)} of {actual.size} cells are out of bounds; "
            f"{first} is {actual[first]}, not {expected[first]} ± {bound[first]}"
        )


def assert_same_bits(actual, expected):
    bits = f"uint{8 * expected.itemsize}"
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits), strict=True)


@attrs.frozen
class Checker:
    """A session, held to the accuracy promised for its algorithm."""

    session: tc.Session
    algorithm: str = "auto"

    def check(self, layer, operands=None, primitives=PRIMITIVES, constant_filter=True):
        """Compare each primitive with the oracle, by default on normal data; return the results."""
        operands = operands or layer.normal_operands()
        results = []
        for primitive in primitives:
            results.append(compute(self.session, layer, primitive, operands, constant_filter))
            assert_accurate(results[-1], layer, primitive, operands, self.algorithm)
        return results
