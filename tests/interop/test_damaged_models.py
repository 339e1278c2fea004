"""A damaged ONNX or GraphDef file loads or gets a clear refusal, however much it asks for."""

import contextlib
import functools
import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.helper import make_function, make_node
from tensorboard.compat.proto import graph_pb2, types_pb2

import tfconv as tc
from tests.interop import graphdef_cases
from tests.interop.onnx_models import model_of, run_tfconv
from tests.interop.test_onnx_files import classifier
from tfconv.interop import graphdef
from tfconv.interop import onnx as tc_onnx
from tfconv.interop.errors import InvalidModelError, UnsupportedError
from tfconv.interop.onnx.outline import mark_external

NUMBERS = [0, 1, -1, 3, 65, 2**24, 2**31 - 1, -(2**31), 2**62]


def fields_of(message):
    """Each field that is set, at any depth, as its message and its descriptor."""
    for field, value in sorted(message.ListFields(), key=lambda pair: pair[0].number):
        yield message, field
        if hasattr(value, "keys"):
            children = [value[key] for key in sorted(value)]
        else:
            children = value if hasattr(value, "extend") else [value]
        for child in children if field.message_type else ():
            yield from fields_of(child)


def mutate(message, random):
    fields = list(fields_of(message))
    texts = [value for m, f in fields if isinstance(value := getattr(m, f.name), str)]

    def other(value):
        if isinstance(value, bytes):
            return random.choice([value[:-1], np.int64(random.choice(NUMBERS)).tobytes()])
        return random.choice(texts) if isinstance(value, str) else random.choice(NUMBERS)

    owner, field = random.choice(fields)
    value = getattr(owner, field.name)
    with contextlib.suppress(ValueError):  # A number can be too large for its field.
        if hasattr(value, "extend") and field.message_type:
            random.choice(value).CopyFrom(random.choice(value))
        elif hasattr(value, "extend"):
            value[random.randrange(len(value))] = other(value[0])
        elif field.message_type:
            owner.ClearField(field.name)
        else:
            setattr(owner, field.name, other(value))


@functools.cache
def exported_graph():
    fetches, _ = graphdef_cases.build("small_cnn", unknown=True)
    return graphdef.as_graph_def(fetches[0])


@pytest.mark.parametrize(
    ("original", "load"), [(classifier, tc_onnx.load), (exported_graph, graphdef.load)]
)
@settings(max_examples=100)
@given(random=st.randoms(use_true_random=True))
def test_a_changed_field_gives_a_model_or_one_of_our_errors(original, load, random):
    message = original()
    message = message.FromString(message.SerializeToString())
    mutate(message, random)
    with contextlib.suppress(tc.Error):
        load(message.SerializeToString())


def doubling(levels, innermost="Neg", **attributes):
    """Each function calls the next twice."""
    model = model_of([make_node("f0", ["x"], ["y"], domain="own", **attributes)], {"x": []})
    model.opset_import.add(domain="own", version=1)
    for level in range(levels):
        op = f"f{level + 1}" if level + 1 < levels else innermost
        domain = "" if op == "Neg" else "own"
        body = [make_node(op, [a], [b], domain=domain) for a, b in ("ab", "bc")]
        model.functions.append(
            make_function("own", f"f{level}", ["a"], ["c"], body, model.opset_import)
        )
    return model


def nested(depth):
    model = model_of([make_node("If", ["yes"], ["y"])], {"x": []}, {"yes": True})
    node = model.graph.node[0]
    for level in range(depth):
        branch = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        branch.output.add(name=f"y{level}")
        node = branch.node.add(op_type="If", input=["yes"], output=[f"y{level}"])
    node.op_type, node.input[0] = "Neg", "x"
    return model


def repeating(field):
    model = classifier()
    (values := getattr(model.graph, field)).append(values[0])
    return model


def filled(shape):
    return model_of([make_node("ConstantOfShape", ["shape"], ["y"])], {}, {"shape": shape})


def test_functions_and_branches_load_within_the_limits():
    assert run_tfconv(doubling(5), 3) == [3]
    assert run_tfconv(nested(32), 3) == [-3]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: doubling(40), UnsupportedError, "250000 nodes"),
        (lambda: doubling(15, note="x" * 10**5), UnsupportedError, "2 GiB"),
        (lambda: doubling(1, body=classifier().graph), UnsupportedError, "takes a graph"),
        (lambda: doubling(2, "f0"), InvalidModelError, "calls itself"),
        (lambda: nested(400), UnsupportedError, "32 deep"),
        (lambda: repeating("input"), InvalidModelError, "'x' twice"),
        (lambda: repeating("initializer"), InvalidModelError, "'w' twice"),
        (lambda: filled([2**62, 0, 2**62]), tc.ShapeError, "node 'y'.* too large for any array"),
        (
            lambda: model_of([make_node("Neg", ["x"], ["y"])], {"x": [2**62, 0, 2**62]}),
            InvalidModelError,
            "no array has",
        ),
        (
            lambda: model_of([make_node("Neg", ["x"], ["y"])], {"x": [1] * 65}),
            InvalidModelError,
            "65 axes",
        ),
    ],
)
def test_an_absurd_onnx_model_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        tc_onnx.load(make())


def test_a_huge_fill_is_refused_only_by_the_run():
    model = tc_onnx.load(filled([2**25, 2**25]))
    with pytest.raises(tc.OutOfMemoryError):
        tc.Session("numpy").run(model.outputs)


def test_any_byte_but_zero_is_true():
    model = model_of([make_node("Identity", ["mask"], ["y"])], {}, {"mask": np.ones(99, bool)})
    model.graph.initializer[0].raw_data = bytes(range(99))
    assert run_tfconv(model)[0].view(np.uint8).tolist() == [0] + [1] * 98


def with_external_weights(folder, offsets, location="data"):
    (folder / "data").write_bytes(np.ones(120, "<f4").tobytes())
    model = model_of([make_node("Sum", [f"w{n}" for n in range(len(offsets))], ["y"])], {})
    for n, offset in enumerate(offsets):
        weight = model.graph.initializer.add(name=f"w{n}", dims=[100], data_type=1)
        mark_external(weight, location, offset, 400)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_weights_may_be_tied_but_not_overlap_without_end(tmp_path):
    assert (run_tfconv(with_external_weights(tmp_path, [0] * 20))[0] == 20).all()
    with pytest.raises(InvalidModelError, match="overlap"):
        tc_onnx.load(with_external_weights(tmp_path, range(0, 80, 4)))


def test_an_empty_location_does_not_make_weights_of_the_model_itself(tmp_path):
    with pytest.raises(InvalidModelError, match="'' is missing"):
        tc_onnx.load(with_external_weights(tmp_path, [0] * 20, location=""))


def zeros(name, *shape):
    tensor = {"dtype": types_pb2.DT_INT32, "tensor_shape": {"dim": [{"size": n} for n in shape]}}
    return {"name": name, "op": "Const", "attr": {"value": {"tensor": tensor}}}


def reading(name, op, *inputs, **counts):
    attributes = {key: {"i": count} for key, count in counts.items()}
    return {"name": name, "op": op, "input": inputs, "attr": attributes}


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([reading("y", "Unpack", "x", num=2)], "its num is 2"),
        ([reading(name, "Split", "zero", "x", num_split=10**4) for name in "ab"], "nothing reads"),
        ([reading("y", "Neg", "x", "x")], "2 inputs, but takes 1"),
        ([zeros("y", *[2**62] * 1000)], "1000 axes"),
        (
            [
                zeros("big", 2**20),
                reading("axis", "Max", "big", "zero"),
                reading("y", "Sum", "x", "axis"),
            ],
            "small constant",
        ),
    ],
)
def test_an_absurd_graphdef_is_refused(nodes, message):
    with pytest.raises(tc.Error, match=message):
        graphdef.load(graph_pb2.GraphDef(node=[zeros("x", 5), zeros("zero"), *nodes]))


def test_many_repeating_constants_take_little_memory():
    graph = graph_pb2.GraphDef(node=[zeros(f"c{n}", 2**16) for n in range(50)])
    tracemalloc.start()
    graphdef.load(graph)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**21
