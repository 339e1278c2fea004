"""Mixtures of attributes that ONNX's own tests leave out, at fixed and at unknown extents."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

import tfconv as tc
from tests.interop.onnx_models import (
    assert_all_close,
    model_of,
    normal,
    run_onnx_runtime,
    run_tfconv,
)
from tfconv.interop.onnx import UnsupportedError, load

X = normal(2, 4, 7, 10)
SAME = [{"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}]


def run_reference(model, x):
    return ReferenceEvaluator(model).run(None, {"x": x})


def check(oracle, op_type, weights=None, opset=22, **attributes):
    node = make_node(op_type, ["x", *(weights or {})], ["y"], **attributes)
    named = {name: array for name, array in (weights or {}).items() if name.strip()}
    node.input[:] = [name.strip() for name in node.input]
    expected = oracle(model_of([node], {"x": X.shape}, named, opset), X)
    for shape in (X.shape, [None] * 4):
        assert_all_close(run_tfconv(model_of([node], {"x": shape}, named, opset), X), expected)


@pytest.mark.parametrize("padding", [*SAME, {"pads": [2, 0, 1, 3]}], ids=str)
@pytest.mark.parametrize("opset", [6, 22])
def test_conv_pads_for_its_dilation(padding, opset):
    weights = {"w": normal(6, 2, 2, 3), "b": normal(6)}
    for strides in ([1, 1], [2, 3]):
        steps = {"strides": strides, "dilations": [3, 2]}
        check(run_reference, "Conv", weights, opset, group=2, **steps, **padding)


@pytest.mark.peer
@pytest.mark.parametrize(
    "attributes",
    [
        *SAME,
        *({**each, "output_padding": [1, 1]} for each in SAME),
        *({**each, "output_shape": [14, 29]} for each in [*SAME, {}]),
        {"output_shape": [18, 33]},
        {"pads": [2, 0, 0, 3], "output_padding": [1, 2]},
    ],
    ids=str,
)
def test_conv_transpose_sizes(attributes):
    weights = {"w": normal(4, 3, 3, 4), "b": normal(6)}
    steps = {"strides": [2, 3], "dilations": [2, 1]}
    check(run_onnx_runtime, "ConvTranspose", weights, group=2, **steps, **attributes)


@pytest.mark.peer
@pytest.mark.parametrize(
    "padding", [*SAME, {"ceil_mode": 1}, {"ceil_mode": 1, "pads": [1, 1, 0, 1]}], ids=str
)
def test_pooling(padding):
    for taps, strides in [([3, 3], [2, 2]), ([2, 4], [2, 4]), ([4, 2], [3, 1])]:
        window = {"kernel_shape": taps, "strides": strides, **padding}
        check(run_onnx_runtime, "MaxPool", **window)
        for counted in (0, 1):
            check(run_onnx_runtime, "AveragePool", count_include_pad=counted, **window)


@pytest.mark.parametrize(
    "coordinates",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
def test_resize(coordinates):
    # A blank name stands for an operand that is left out.
    targets = [
        {" ": None, "scales": np.float32([1, 1, 1.75, 0.625])},
        {" ": None, "  ": None, "sizes": [2, 4, 4, 23]},
        {" ": None, "  ": None, "sizes": [2, 7, 7, 4]},
    ]
    modes = [{"nearest_mode": "floor"}, {"mode": "linear"}, {"mode": "cubic", "antialias": 1}]
    for target, mode in itertools.product(targets, modes):
        check(run_reference, "Resize", target, coordinate_transformation_mode=coordinates, **mode)


@pytest.mark.peer
def test_softmax_before_opset_13_takes_all_later_axes_together():
    check(run_onnx_runtime, "Softmax", opset=11)


def test_a_function_is_inlined():
    body = [make_node("Neg", ["a"], ["b"])]
    model = model_of([make_node("Flip", ["x"], ["y"], domain="local")], {"x": X.shape})
    model.functions.append(
        helper.make_function("local", "Flip", ["a"], ["b"], body, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    assert_all_close(run_tfconv(model, X), [-X])


def test_the_erfc_that_tf2onnx_writes_is_read():
    model = model_of([make_node("Erfc", ["x"], ["y"])], {"x": X.shape})
    assert_all_close(run_tfconv(model, X), tc.Session("numpy").run([1 - tc.erf(X)]))


def test_an_op_of_an_old_opset_is_refused_by_name():
    with pytest.raises(UnsupportedError, match=r"Add of opset 6.*opset 11 or later"):
        load(model_of([make_node("Add", ["x", "x"], ["y"])], {"x": [2]}, opset=6))


def test_sizes_that_are_fed_may_not_resize_the_channels():
    model = model_of([make_node("Resize", ["x", "", "", "sizes"], ["y"])], {"x": X.shape})
    model.graph.input.append(helper.make_tensor_value_info("sizes", TensorProto.INT64, [4]))
    assert run_tfconv(model, X, [2, 4, 3, 5])[0].shape == (2, 4, 3, 5)
    for sizes in ([2, 8, 3, 5], [4, 2, 3, 5], [1, 8, 3, 5]):
        with pytest.raises(tc.ShapeError):
            run_tfconv(model, X, sizes)
