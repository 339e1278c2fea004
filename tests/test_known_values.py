"""Results that TensorFlow and TensorFlow Haskell publish in their own tests."""

import math

import numpy as np
import pytest

import tfconv as tc
from tests import oracle
from tests.harness import compute
from tests.oracle import FILTER_GRADIENT, FORWARD, INPUT_GRADIENT, Layer

ONE_CHANNEL = Layer((2, 3), (2, 2), padding="VALID")

on_counting_operands = pytest.mark.parametrize(
    ("layer", "primitive", "expected"),
    [
        (
            Layer((2, 3), (2, 2), 3, 3, padding="VALID"),
            FORWARD,
            [2271, 2367, 2463, 2901, 3033, 3165],
        ),
        (
            Layer((2, 3), (2, 2), 3, 3, strides=(2, 2)),
            FORWARD,
            [2271, 2367, 2463, 1230, 1305, 1380],
        ),
        (ONE_CHANNEL, INPUT_GRADIENT, [1, 4, 4, 3, 10, 8]),
        (ONE_CHANNEL, FILTER_GRADIENT, [5, 8, 14, 17]),
        (
            Layer((2, 3), (2, 2), 1, 2, groups=2, padding="VALID", depthwise=True),
            FORWARD,
            [196, 216, 272, 296, 252, 280, 344, 376],
        ),
    ],
    ids=["valid", "same-strided", "input-gradient", "filter-gradient", "depthwise"],
)


def counting(shape):
    return np.arange(1, math.prod(shape) + 1).reshape(shape)


@on_counting_operands
def test_oracle_gives_tensorflows_values(layer, primitive, expected):
    assert oracle.exact(layer, primitive, layer.operands(counting)).ravel().tolist() == expected


@on_counting_operands
def test_engines_give_tensorflows_values(session, layer, primitive, expected):
    result = compute(session, layer, primitive, layer.operands(counting))
    assert result.ravel().tolist() == expected


@pytest.mark.parametrize(
    ("forward", "backprop_input"),
    [
        (tc.conv2D, tc.conv2DBackpropInput),
        (tc.depthwiseConv2dNative, tc.depthwiseConv2dNativeBackpropInput),
    ],
)
def test_engines_give_haskells_gradients(session, forward, backprop_input):
    """Each of the two ops is the other's gradient."""
    ones = np.ones((2, 2, 1, 1), "float32")
    spread = backprop_input([1, 2, 2, 1], ones, np.ones((1, 1, 1, 1), "float32"))
    assert session.run(spread).ravel().tolist() == [1, 1, 1, 1]
    assert session.run(forward(spread, ones)).ravel().tolist() == [4]
