import pickle
from collections import deque

import numpy as np
import pytest

import tfconv as tc
from tests.frontend.doubles import ramp

X, W, DY = ramp(1, 5, 6, 4), ramp(3, 2, 4, 2), ramp(1, 3, 5, 2)


class MaskedFile:
    """As a netCDF variable is."""

    def __array__(self, dtype=None, copy=None):
        return np.ma.masked_array([1.0, -9999.0], [False, True])


@pytest.mark.parametrize(
    ("options", "extents"),
    [
        ({}, (3, 5)),
        ({"padding": "Same", "strides": 2}, (3, 3)),
        ({"padding": "causal", "dilations": (1, 3)}, (5, 6)),
        ({"padding": tc.Padding.FULL}, (7, 7)),
        ({"padding": 1}, (5, 7)),
        ({"padding": [2, (0, 1)]}, (7, 6)),
        ({"padding": np.array([[2, 2], [0, 1]])}, (7, 6)),
        ({"padding": "EXPLICIT", "explicit_paddings": [0, 0, 2, 2, 0, 1, 0, 0]}, (7, 6)),
        ({"strides": [1, 2, 1, 1], "explicit_paddings": [], "use_cudnn_on_gpu": True}, (2, 5)),
        ({"dilations": (1, 6)}, (3, 0)),
    ],
)
def test_spellings(options, extents):
    assert tc.conv2D(X, W, **options).shape == (1, *extents, 2)


def test_full_rank_lists_follow_the_data_format():
    y = tc.conv2D(
        ramp(1, 4, 5, 6),
        W,
        data_format="NCHW",
        strides=[1, 1, 2, 3],
        padding="EXPLICIT",
        explicit_paddings=[0, 0, 0, 0, 1, 2, 3, 4],
    )
    assert (y.op.strides, y.op.padding) == ((2, 3), ((1, 2), (3, 4)))
    assert y.op.data_format is tc.DataFormat.CHANNEL_FIRST


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 2}, "unknown keyword 'stride'"),
        ({"strides": 0}, "strides must be between 1"),
        ({"strides": 1.5}, "strides takes whole numbers"),
        ({"strides": True}, "strides takes whole numbers"),
        ({"strides": [1, 1, 1]}, "3 entries"),
        ({"dilations": [2, 1, 1, 1]}, "batch and channel"),
        ({"padding": "reflect"}, "not one of VALID"),
        ({"padding": -1}, "padding must be between 0"),
        ({"padding": 2**40}, "padding must be between 0"),
        ({"padding": 2**30}, "limit of 2"),
        ({"padding": [(1, 2, 3), 1]}, "pair"),
        ({"padding": "EXPLICIT"}, "must be 8 ints"),
        ({"padding": "EXPLICIT", "explicit_paddings": [1] * 8}, "batch and channel"),
        ({"explicit_paddings": [0] * 8}, "needs padding='EXPLICIT'"),
        ({"data_format": "NDHWC"}, "2-D data"),
        ({"boundary": "wrap"}, "nothing to fill"),
        ({"boundary": "mirror"}, "not one of constant"),
        ({"dilations": 3}, "spans 7 cells"),
        ({"name": "y:0"}, "name"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tc.Error, match=f"^conv2D: .*{message}"):
        tc.conv2D(X, W, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tc.conv2D(X[0], W), r"input has shape \[5, 6, 4\]"),
        (lambda: tc.conv2D(X, W[:, :, :3]), "4 channels.*depth of 3"),
        (lambda: tc.conv2D(X, W[:, :, :1]), "4 groups"),
        (lambda: tc.conv2D(X, W[:, :, :0]), "depth is 0"),
        (lambda: tc.conv2D(X, W[:0]), "at least one tap"),
        (lambda: tc.conv(X, W[0, 0]), "spatial axes"),
        (lambda: tc.depthwiseConv2dNative(X, W[:, :, :2]), "filter is for 2"),
        (lambda: tc.conv2DBackpropInput(X.shape, W, DY[:, 1:]), r"\[1, 2, 5, 2\].*\[1, 3, 5, 2\]"),
        (lambda: tc.conv2DBackpropInput([5, 6, 4], W, DY), "vector of 4 sizes"),
        (lambda: tc.conv2DBackpropInput([-1, 5, 6, 4], W, DY), "negative"),
        (lambda: tc.conv2DBackpropInput([None, 5, 6, 4], W, DY), r"tc\.shape"),
        (lambda: tc.conv2DBackpropInput([1, 2**70, 6, 4], W, DY), "too large"),
        (lambda: tc.conv2DBackpropFilter(X, tc.constant(np.ones(4)), DY), "must be integers"),
        (lambda: tc.conv3DBackpropInput(X[:, :, :, 0], W[None], DY[None]), "rank 5"),
        (lambda: tc.conv_transpose(X, W), r"\[taps, taps, out / groups, in\]"),
        (lambda: tc.conv_transpose(DY, W, padding=9), "crops"),
        (lambda: tc.conv2D(np.ma.masked_array(X), W), "masked.*ambiguous"),
        (lambda: tc.conv2D(list(np.ma.masked_array(X)), W), "masked.*ambiguous"),
        (lambda: tc.constant(([[1.0]], [np.ma.masked_array([2.0])])), "masked.*ambiguous"),
        (lambda: tc.constant(deque([np.ma.masked_array([2.0])])), "masked.*ambiguous"),
        (lambda: tc.constant([1, np.ma.masked_array(2, True)]), "masked.*ambiguous"),
        (lambda: tc.constant(MaskedFile()), "masked.*ambiguous"),
        (lambda: tc.reshape(X, np.ma.masked_array([-1], True)), "masked.*ambiguous"),
        (lambda: tc.conv2D(None, W), "input must be an array of numbers"),
        (lambda: tc.conv2D(X > 0, W > 0), r"bool.*tc\.cast"),
        (lambda: tc.conv2D(tc.constant(X, "float64"), tc.constant(W)), r"float64.*tc\.cast"),
        (lambda: tc.conv2D(tc.cast(X, "uint16"), W), r"filter is float32.*tc\.cast"),
        (lambda: tc.conv2D(tc.constant(X), W * 1j), r"complex64.*tc\.cast"),
        (lambda: tc.conv2D(tc.constant(X, "float16"), W * 1e5), r"range of float16.*tc\.cast"),
        (lambda: tc.constant(X) * 10**20, "as a float"),
        (lambda: tc.constant(-1, "uint8"), "range of uint8"),
        (lambda: tc.constant(np.broadcast_to(0.0, (2**25, 2**25))), "memory"),
        (lambda: tc.placeholder("text", [1]), "numeric dtype"),
        (lambda: tc.placeholder("float32", None), "rank"),
        (lambda: tc.placeholder("float32", [-2]), "extent -2"),
    ],
)
def test_bad_operands(build, message):
    with pytest.raises(tc.Error, match=message):
        build()


def test_arrays_promote_together_but_follow_a_tensor():
    assert tc.conv2D(X.astype("uint8"), W).dtype == "float32"
    assert tc.conv2D(X, W.astype(">f8")).dtype == "float64"
    assert tc.conv2D(tc.constant(X), W.astype("float64")).dtype == "float32"


def test_unknown_extents_are_inferred_as_far_as_possible():
    x = tc.placeholder("float32", [None, 5, None, 4])
    y = tc.conv2D(x, W)
    assert y.shape == (None, 3, None, 2)
    assert tc.conv2DBackpropInput(tc.cast(tc.shape(x), "int32"), W, y).shape == x.shape
    assert tc.conv2DBackpropInput(tc.shape(x), W, DY).shape == (1, 5, None, 4)
    any_filter = tc.placeholder("float32", [None] * 4)
    assert tc.conv2D(x, any_filter, padding="SAME", strides=2).shape == (None, 3, None, None)


def test_sizes_may_give_only_the_extents():
    assert tc.conv2DBackpropInput([5, 6], W, DY).shape == X.shape


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, (1, 7, 10, 4)),
        ({"padding": "SAME"}, (1, 6, 10, 4)),
        ({"padding": "FULL"}, (1, 3, 8, 4)),
        ({"padding": 1}, (1, 5, 8, 4)),
        ({"output_shape": (8, 11)}, (1, 8, 11, 4)),
        ({"output_shape": (1, 7, 10, 8)}, (1, 7, 10, 8)),
    ],
)
def test_transposed_shapes(options, shape):
    assert tc.conv_transpose(DY, W, strides=2, **options).shape == shape


def test_params_merge_and_win_over_the_arguments_after_them():
    params = tc.OpParams(strides=[3, 3], padding="SAME") | tc.OpParams(strides=[2, 2], name="y")
    assert {params} == {tc.OpParams(strides=(2, 2), padding="SAME", name="y")}
    assert pickle.loads(pickle.dumps(params)).strides == (2, 2)
    y = tc.conv2D_(params, tc.Padding.VALID, tc.DataFormat.CHANNEL_LAST, X, filter=W)
    assert (y.name, y.op) == ("y", tc.conv2D(X, W, strides=2, padding="SAME").op)
    with pytest.raises(tc.ArgumentTypeError, match="OpParams"):
        tc.conv2D_(None, "SAME", "NHWC", X, W)
