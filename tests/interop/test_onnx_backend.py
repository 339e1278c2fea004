"""ONNX's own node tests, for every op that tfconv claims."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from tests.interop.onnx_models import model_of
from tests.processes import REPOSITORY
from tfconv.interop.onnx import Backend, UnsupportedError
from tfconv.interop.onnx.importers import CONVERTERS
from tfconv.interop.onnx.reading import all_nodes

# They draw a mask from NumPy's generator, and training mode is refused.
RANDOM = {f"test_training_dropout{end}" for end in ("", "_default", "_default_mask", "_mask")}
# It counts the cells that only ceil_mode adds. PyTorch, ONNX Runtime and tfconv do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@pytest.fixture(scope="module")
def cases():
    """By op, without those that test the definition of a function in other ops."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loaded = load_model_tests(kind="node")
    by_op = {}
    for case in loaded:
        if case.model is None:  # Older releases of onnx keep the cases in files.
            pytest.skip("needs an onnx that builds its test cases in memory")
        op_types = {node.op_type for node in all_nodes(case.model.graph)}
        if op_types <= set(CONVERTERS) and "_expanded" not in case.name:
            by_op.setdefault(case.model.graph.node[-1].op_type, []).append(case)
    return by_op


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def is_in_scope(case):
    """Whether it has only tensors of the dtypes that NumPy has."""
    values = [as_array(value) for data in case.data_sets for side in data for value in side]
    declared = [each.type for each in (*case.model.graph.input, *case.model.graph.output)]
    return all(each.HasField("tensor_type") for each in declared) and all(
        value.dtype.kind in "biuf" and value.dtype.isbuiltin == 1 for value in values
    )


def check(case, engine):
    model = Backend.prepare(case.model, engine=engine)
    for inputs, expected in case.data_sets:
        results = model.run([as_array(value) for value in inputs])
        for result, wanted in zip(results, map(as_array, expected), strict=True):
            np.testing.assert_allclose(result, wanted, case.rtol, case.atol, strict=True)


@pytest.mark.parametrize("op_type", sorted(set(CONVERTERS) - {"Erfc"}))
def test_the_node_tests_pass(cases, op_type):
    assert cases[op_type]
    for case in cases[op_type]:
        try:
            if case.name == DISPUTED:
                with pytest.raises(AssertionError, match="Not equal to tolerance"):
                    check(case, "numpy")
            elif is_in_scope(case) and case.name not in RANDOM:
                check(case, "numpy")
            else:
                with pytest.raises(UnsupportedError):
                    check(case, "numpy")
        except BaseException as error:
            error.add_note(f"in {case.name}")
            raise


@pytest.mark.parametrize(("op_type", "count"), [("Conv", 6), ("ConvTranspose", 11), ("LSTM", 4)])
def test_every_convolution_and_lstm_test_passes_on_the_cpu_engine(cases, op_type, count):
    assert len(cases[op_type]) >= count
    for case in cases[op_type]:
        check(case, "cpu")


def test_one_node_runs_alone():
    node = onnx.helper.make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)
    results = Backend.run_node(node, [np.ones((2, 3), "float32"), np.array([1])], engine="numpy")
    assert results.y.tolist() == [3, 3]


def test_the_docs_list_the_ops():
    text = (REPOSITORY / "docs" / "onnx.md").read_text("utf-8")
    table = text.partition("## Ops")[2].partition("\n## ")[0]
    rows = [line.split("|")[2] for line in table.splitlines() if line.startswith("|")]
    assert {name.strip() for row in rows[2:] for name in row.split(",")} == set(CONVERTERS)


def test_inputs_with_the_same_bytes_but_other_shapes_get_graphs_of_their_own():
    nodes = [
        onnx.helper.make_node("Shape", ["x"], ["axes"], end=1),
        onnx.helper.make_node("Unsqueeze", ["z", "axes"], ["y"]),
    ]
    model = Backend.prepare(model_of(nodes, {"x": [None, None], "z": [5, 6]}), engine="numpy")
    shapes = [
        model.run([np.zeros(x, "f4"), np.zeros((5, 6), "f4")]).y.shape for x in ((1, 2), (2, 1))
    ]
    assert shapes == [(5, 1, 6), (5, 6, 1)]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_integer_division_truncates_for_every_pair(dtype):
    every = np.arange(256).astype(dtype)
    a, b = every[:, None], every[1:]
    remainder = np.fmod(a.astype(int), b)
    for node, expected in [
        (onnx.helper.make_node("Mod", ["a", "b"], ["y"], fmod=1), remainder),
        (onnx.helper.make_node("Div", ["a", "b"], ["y"]), (a - remainder) // b),
    ]:
        result = Backend.run_node(node, [a, b], engine="numpy").y
        np.testing.assert_array_equal(result, expected.astype(dtype))
