"""GraphDefs out and in again, and damaged ones, without TensorFlow."""

import doctest
import random
from pathlib import Path

import numpy as np
import pytest
from tensorboard.compat.proto import graph_pb2, types_pb2

import tfconv as tc
from tests.interop import graphdef_cases as cases
from tests.processes import run_python
from tfconv.interop import graphdef
from tfconv.interop.graphdef.export_rules import FUNCTION_OPS
from tfconv.interop.graphdef.messages import attribute_message
from tfconv.ops.functions import FUNCTIONS

QUICK = [name for name in cases.CASES if name.startswith(("2d", "depthwise")) or "-" not in name]
QUICK += ["1d-causal", "3d-explicit", "3d-depth-2"]


@pytest.fixture
def session():
    with tc.Session("numpy") as session:
        yield session


@pytest.fixture
def layer():
    x = tc.placeholder("float32", [None, 5, 5, 2], name="x")
    w = tc.constant(np.ones((3, 3, 2, 4), np.float32), name="w")
    return graphdef.as_graph_def(tc.relu(tc.conv2D(x, w, padding="SAME", name="conv"), name="y"))


def node(graph, name):
    return next(each for each in graph.node if each.name == name)


@pytest.mark.parametrize("unknown", [False, True], ids=["known", "unknown"])
@pytest.mark.parametrize("name", QUICK)
def test_round_trip(session, name, unknown):
    fetches, feeds = cases.build(name, unknown)
    data = graphdef.as_graph_def(fetches).SerializeToString()
    model = graphdef.load(data, {x.name: x for x in feeds}, [y.name for y in fetches])
    results = session.run([model.outputs[y.name] for y in fetches], feeds)
    cases.assert_all_close(results, session.run(fetches, feeds), 1e-12)


def test_every_elementwise_function_is_exported():
    assert set(FUNCTION_OPS) == set(FUNCTIONS) - {"conj"}  # complex tensors are refused


def test_a_plain_layer_is_node_for_node(layer):
    assert [(each.name, each.op, each.input) for each in layer.node] == [
        ("x", "Placeholder", []),
        ("w", "Const", []),
        ("conv", "Conv2D", ["x", "w"]),
        ("y", "Relu", ["conv"]),
    ]


def test_fetches_and_placeholders_keep_their_names_and_others_give_way():
    x = tc.placeholder("float32", [2], name="x")
    y = tc.exp(tc.tanh(tc.relu(tc.abs(x, name="x"), name="/a b"), name="y"), name="y")
    ops = {each.name: each.op for each in graphdef.as_graph_def({"y": y}).node}
    assert ops == {"x": "Placeholder", "x_1": "Abs", "n/a_b": "Relu", "y_1": "Tanh", "y": "Exp"}


def test_variables_are_frozen_at_the_sessions_values(session):
    v = tc.variable(np.ones(2), name="v")
    y = tc.multiply(v, 2, name="y")
    with pytest.raises(tc.ArgumentError, match=r"'v'.*session="):
        graphdef.as_graph_def(y)
    session.run(tc.assign(v, [3, 4]))
    model = graphdef.load(graphdef.as_graph_def(y, session))
    assert session.run(model.outputs)["y"].tolist() == [6, 8]


def test_all_that_cannot_be_exported_is_listed(session):
    x = tc.conv(np.ones((1, 2, 2, 2, 2, 1)), np.ones((1,) * 6), name="hyper")
    fetches = [tc.dropout(x, 0.5), tc.group(tc.assign(tc.variable(1.0), 2)), tc.constant(1j)]
    with pytest.raises(graphdef.UnsupportedError) as raised:
        graphdef.as_graph_def(fetches, session)
    for word in ("4 dimensions", "'hyper'", "dropout", "assign", "group", "complex128"):
        assert word in str(raised.value)


def test_a_dilated_window_keeps_a_nan_to_itself(session):
    x = np.ones((1, 7, 7, 1))
    x[0, 3, 3] = np.nan
    y = tc.depthwiseConv2dNative(x, np.ones((2, 2, 1, 1)), dilations=3)
    (result,) = session.run(graphdef.load(graphdef.as_graph_def(y)).outputs).values()
    assert np.isnan(result).sum() == 4


def test_deep_graphs_need_no_recursion(session):
    y = x = tc.placeholder("float32", [], name="x")
    for _ in range(3001):
        y = -y
    model = graphdef.load(graphdef.as_graph_def(y))
    assert session.run(model.outputs[y.name], {model.inputs[x.name]: 2}) == -2


def test_load_takes_a_path_and_names_the_tensors(layer, tmp_path):
    path = tmp_path / "layer.pb"
    path.write_bytes(layer.SerializeToString())
    model = graphdef.load(path)
    assert (list(model.inputs), list(model.outputs)) == (["x"], ["y"])
    assert all(tensor.name == name for name, tensor in model.tensors.items())
    assert model.tensors["conv"].shape == (None, 5, 5, 4)


def test_inputs_and_outputs_cut_around_unsupported_ops(layer, session):
    node(layer, "conv").op = "DecodeJpeg"
    layer.node.add(name="top", op="TopKV2", input=["y"])
    with pytest.raises(graphdef.UnsupportedError, match="DecodeJpeg, at 'conv'\n  TopKV2"):
        graphdef.load(layer)
    model = graphdef.load(layer, inputs={"conv:0": [-1.0, 2.0]}, outputs=["y:0"])
    assert session.run(model.outputs["y"]).tolist() == [0, 2]


@pytest.mark.parametrize("size", [0, 5, 2**20])
def test_the_last_listed_value_fills_a_constant(session, size):
    tensor = {"dtype": types_pb2.DT_HALF, "tensor_shape": {"dim": [{"size": size + 2}]}}
    value = {"tensor": tensor | {"half_val": [0x3C00, 0x4000]}}
    graph = graph_pb2.GraphDef(node=[{"name": "c", "op": "Const", "attr": {"value": value}}])
    assert session.run(graphdef.load(graph).outputs["c"]).tolist() == [1] + [2] * (size + 1)


def _filter_dims(graph):
    return node(graph, "w").attr["value"].tensor.tensor_shape.dim


DAMAGE = {
    "cycle": lambda graph: node(graph, "conv").input.append("y"),
    "which the graph lacks": lambda graph: graph.node.remove(node(graph, "w")),
    "repeated": lambda graph: graph.node.add(name="x", op="NoOp"),
    "lacks the attribute 'strides'": lambda graph: node(graph, "conv").attr.pop("strides"),
    "'conv' .Conv2D. is not valid": lambda graph: node(graph, "conv").input.pop(),
    "takes 864 bytes": lambda graph: _filter_dims(graph).add(size=3),
    "no array has": lambda graph: _filter_dims(graph).add(size=-7),
    "of memory": lambda graph: _filter_dims(graph).add(size=2**50),
    "rank is unknown": lambda graph: node(graph, "x").attr.pop("shape"),
    "freeze it": lambda graph: setattr(node(graph, "w"), "op", "VariableV2"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_graph_is_refused(layer, message):
    DAMAGE[message](layer)
    with pytest.raises(tc.Error, match=message):
        graphdef.load(layer)


def test_truncated_and_foreign_files_are_refused(layer, tmp_path):
    for source in (layer.SerializeToString()[:150], b"", b"PK\x03\x04 a zip file", tmp_path):
        with pytest.raises(graphdef.InvalidModelError, match="not a binary GraphDef"):
            graphdef.load(source)


def test_changed_bytes_raise_only_our_errors():
    data = graphdef.as_graph_def(cases.build("1d-causal", unknown=True)[0][0]).SerializeToString()
    generator, refused = random.Random(0), 0
    for _ in range(200):
        changed = bytearray(data)
        changed[generator.randrange(len(data))] = generator.randrange(128)
        try:
            graphdef.load(bytes(changed))
        except tc.Error:
            refused += 1
    assert refused


def test_tensorflow_is_not_imported():
    run_python("-c", "import sys, tfconv.interop.graphdef; assert 'tensorflow' not in sys.modules")


def test_the_page_runs(monkeypatch, tmp_path):
    page = Path(__file__).parents[2] / "docs" / "graphdef.md"
    monkeypatch.chdir(tmp_path)
    outcome = doctest.testfile(str(page), module_relative=False)
    assert outcome.attempted
    assert not outcome.failed
    text = page.read_text(encoding="utf-8")
    assert not [op for op in graphdef.loading.RULES if f"`{op}`" not in text]


CELLS = np.arange(16, dtype=np.int32)
DEEP, WIDE = (
    CELLS.reshape(1, 1, 2, 8),
    CELLS.reshape(2, 2, 2, 2).transpose(1, 0, 2, 3).reshape(1, 2, 4, 2),
)
FIRST = (0, 3, 1, 2)


@pytest.mark.parametrize(
    ("op", "attributes", "operands", "expected"),
    [
        ("DepthToSpace", {"block_size": 2}, [DEEP], WIDE),
        ("SpaceToDepth", {"block_size": 2}, [WIDE], DEEP),
        (
            "DepthToSpace",
            {"block_size": 2, "data_format": "NCHW"},
            [DEEP.transpose(FIRST)],
            WIDE.transpose(FIRST),
        ),
        ("Div", {}, [np.int8([-128, -7, 7]), np.int8([3, 2, -2])], np.int8([-42, -3, -3])),
        ("Prod", {}, [np.int32([[2, 3], [4, 5]]), [-1]], np.int32([6, 20])),
        ("Range", {}, [np.int32(7), np.int32(0), np.int32(-3)], np.int32([7, 4, 1])),
        ("Tile", {}, [np.int32([[1, 2]]), [2, 2]], np.int32([[1, 2, 1, 2]] * 2)),
    ],
)
def test_ops_that_are_composed_of_others(session, op, attributes, operands, expected):
    constants = [tc.constant(operand) for operand in operands]
    graph = graphdef.as_graph_def(constants)
    messages = {name: attribute_message(value) for name, value in attributes.items()}
    graph.node.add(name="y", op=op, input=[each.name for each in constants], attr=messages)
    np.testing.assert_array_equal(
        session.run(graphdef.load(graph).outputs["y"]), expected, strict=True
    )
