"""ONNX Runtime, and `load`, run what `save` writes and get what tfconv does."""

import numpy as np
import onnx
import pytest

import tfconv as tc
from tests.interop.onnx_models import assert_all_close, normal, run_onnx_runtime, run_tfconv
from tfconv import nn
from tfconv.graph.op import Op
from tfconv.interop.onnx import UnsupportedError, save, saving
from tfconv.interop.onnx.exporters import RULES
from tfconv.ops.elementwise import elementwise
from tfconv.ops.functions import FUNCTIONS

IMAGES, PLANES, FILTER = (2, 9, 8, 4), (2, 4, 9, 8), (3, 2, 4, 6)


def with_options(builder, **options):
    return lambda *operands: builder(*operands, **options)


def integers(x):
    return tc.cast(x * 10, "int32")


CONVOLUTIONS = {
    "valid": (with_options(tc.conv2D, strides=(2, 3)), IMAGES, FILTER),
    "same": (with_options(tc.conv2D, padding="SAME", strides=2, dilations=(1, 3)), IMAGES, FILTER),
    "grouped": (
        with_options(tc.conv2D, padding=[(2, 0), (1, 3)], strides=(3, 1), data_format="NCHW"),
        PLANES,
        (3, 2, 2, 6),
    ),
    "depthwise": (
        with_options(tc.depthwiseConv2dNative, padding="SAME", dilations=2),
        IMAGES,
        (3, 3, 4, 2),
    ),
    "causal": (with_options(tc.conv1D, padding="CAUSAL", strides=2), (2, 11, 3), (4, 3, 2)),
    "full": (with_options(tc.conv3D, padding="FULL"), (1, 3, 4, 5, 2), (2, 1, 3, 2, 3)),
    "transposed": (with_options(tc.conv_transpose, strides=(2, 3)), IMAGES, (3, 2, 5, 4)),
    "transposed same": (
        with_options(tc.conv_transpose, padding="SAME", strides=3),
        IMAGES,
        (4, 2, 5, 4),
    ),
    **{
        mode: (with_options(tc.conv2D, padding="SAME", strides=2, boundary=mode), IMAGES, FILTER)
        for mode in ("reflect", "symmetric", "edge", "wrap")
    },
}
OTHERS = {
    "max pool": (lambda x: tc.max_pool(x, 3, 2, "SAME"), IMAGES),
    "wide pads": (lambda x: tc.max_pool(x, 2, 1, 2, "NCHW", dilations=2), PLANES),
    "avg pool": (lambda x: tc.avg_pool(x, (3, 2), 2, "SAME"), IMAGES),
    "linear": (lambda x: tc.resize(x, (13, 5), coordinates="align_corners"), IMAGES),
    "nearest": (lambda x: tc.resize(x, scale=(1.5, 0.7), method="nearest"), IMAGES),
    "normalised": (lambda x: x * tc.group_norm(tc.batch_norm(x, training=True) ** 3, 2), IMAGES),
    "dense": (lambda a, b: tc.softmax(tc.matmul(a, b, True, True)), (2, 3, 4), (5, 3)),
    "broadcast": (lambda a, b: tc.maximum(a / (2 + b * b), b) - b, (2, 3, 4), (3, 1)),
    "reductions": (lambda x: tc.reduce_max(x, 1) * tc.reduce_min(x, (0, 1)), IMAGES),
    "slices": (lambda x: tc.concat([x[:, ::-2, 1:], x[:, 2:5, :-1], x[:, -20::-1, 1:]], 1), IMAGES),
    "gather": (lambda x: tc.gather(tc.transpose(x), [[0, -1], [0, 2]], 1), IMAGES),
    "pad": (lambda x, fill: tc.pad(x, [(1, 0), (-1, 2)], constant_values=fill), (3, 4), ()),
    "activations": (lambda x: tc.gelu(x) + tc.hard_swish(x) * tc.tanh(tc.silu(x)), IMAGES),
    "logarithms": (lambda x: tc.log1p(abs(x)) + tc.log(tc.exp(x) + 1) * tc.erf(x), IMAGES),
    "rounding": (lambda x: tc.floor(x) * tc.ceil(x) + tc.round(x) * x + x % 0.7 + x // -0.3, (9,)),
    "logic": (
        lambda x: tc.where((x < 0) & ~(x <= -1) | tc.not_equal(tc.sign(x), 1), x, 2 * x),
        (9,),
    ),
    "integers": (
        lambda x: x * tc.cast((integers(x) // -3) & ~(integers(x) % 4) | 1, "float32"),
        (9,),
    ),
}


def with_derivatives(y, xs):
    """The result, its gradients, and theirs."""
    first = tc.gradients(y * y, xs)
    return [y, *first, *tc.gradients(first[0] * first[0], xs)]


@pytest.mark.peer
@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("name", CONVOLUTIONS | OTHERS)
def test_onnx_runtime_computes_the_same_values_and_derivatives(tmp_path, name, dynamic):
    function, *shapes = (CONVOLUTIONS | OTHERS)[name]
    declared = [list(shape) for shape in shapes]
    if dynamic:
        channels = 1 if shapes[0] == PLANES else len(shapes[0]) - 1
        declared[0] = [n if axis == channels else None for axis, n in enumerate(shapes[0])]
    xs = [tc.placeholder("float32", shape) for shape in declared]
    outputs, arrays = with_derivatives(function(*xs), xs), [normal(*shape) for shape in shapes]
    save(tmp_path / "graph.onnx", xs, outputs)

    onnx.checker.check_model(tmp_path / "graph.onnx", full_check=True)
    expected = tc.Session("numpy").run(outputs, dict(zip(xs, arrays, strict=True)))
    assert_all_close(run_onnx_runtime(tmp_path / "graph.onnx", *arrays), expected, 1e-4)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_comes_back_and_has_explicit_pads(tmp_path, name):
    function, input_shape, filter_shape = CONVOLUTIONS[name]
    x, batch = tc.placeholder("float32", [None, *input_shape[1:]]), normal(*input_shape)
    y = function(x, normal(*filter_shape))
    save(tmp_path / "graph.onnx", x, y)

    graph = onnx.load(tmp_path / "graph.onnx").graph
    [node] = [node for node in graph.node if node.op_type.startswith("Conv")]
    assert {"pads", "auto_pad"} & {each.name for each in node.attribute} == {"pads"}
    assert node.input[1] in {weight.name for weight in graph.initializer}
    expected = tc.Session("numpy").run([y], {x: batch})
    assert_all_close(run_tfconv(tmp_path / "graph.onnx", batch), expected)


def test_every_op_has_a_rule_or_is_known_to_need_none():
    def leaves(op):
        children = [
            each for each in op.__subclasses__() if each.__module__.startswith("tfconv.ops")
        ]
        return {leaf for child in children for leaf in leaves(child)} if children else {op.__name__}

    sources, refused = {"Constant", "Placeholder", "Variable"}, {"Assign", "Group", "RandomUniform"}
    refused |= {"Fused", "InTraining", "OneHot", "Recurrence", "LstmBackprop"}
    assert leaves(Op) - {op.__name__ for op in RULES} <= sources | refused


@pytest.mark.parametrize("function", sorted(set(FUNCTIONS) - {"where", "conj"}))
def test_every_elementwise_function_is_saved_as_valid_onnx(tmp_path, function):
    x = tc.placeholder("int32" if function.startswith(("bitwise", "invert")) else "float32", [3])
    y = elementwise(function, *[x] * getattr(FUNCTIONS[function], "nin", 1 + (function == "power")))
    save(tmp_path / "graph.onnx", x, y)
    onnx.checker.check_model(tmp_path / "graph.onnx", full_check=True)


def test_names_are_kept_and_made_unique(tmp_path):
    a, b = (tc.placeholder("float32", [2], name="x") for _ in range(2))
    save(tmp_path / "graph.onnx", [a, b], {"sum": tc.add(a, b, name="x"), "first": a})
    graph = onnx.load(tmp_path / "graph.onnx").graph
    assert [each.name for each in (*graph.input, *graph.output)] == ["x", "x_1", "sum", "first"]
    ones = np.ones(2, "float32")
    assert_all_close(run_tfconv(tmp_path / "graph.onnx", ones, 2 * ones), [3 * ones, ones])


def test_a_long_chain_needs_no_recursion(tmp_path):
    y = x = tc.placeholder("float32", [1])
    for _ in range(2001):
        y = -y
    save(tmp_path / "graph.onnx", x, y)
    assert run_tfconv(tmp_path / "graph.onnx", [1.0]) == [-1]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: tc.dropout(x, 0.5), UnsupportedError, "training=False"),
        (lambda x: nn.BatchNorm()(x[None], True), UnsupportedError, "training=False"),
        (lambda x: tc.assign(tc.variable(normal(2)), x), UnsupportedError, "assign"),
        (lambda x: tc.cast(x, "complex64"), UnsupportedError, "complex64"),
        (lambda x: x + tc.placeholder("float32", [], "other"), tc.ArgumentError, "'other'"),
    ],
)
def test_a_refusal_leaves_the_old_file(tmp_path, build, error, message):
    x, path = tc.placeholder("float32", [2]), tmp_path / "graph.onnx"
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        save(path, x, build(x), tc.Session("numpy"))
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize("limit", [0, saving.MOST_EMBEDDED_BYTES], ids=["external", "embedded"])
def test_a_full_disk_leaves_the_old_model(tmp_path, monkeypatch, limit):
    def fail(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr(saving, "MOST_EMBEDDED_BYTES", limit)
    x, path, weights = tc.placeholder("float32", [500]), tmp_path / "graph.onnx", normal(500)
    save(path, x, x * weights)
    files = set(tmp_path.iterdir())
    assert len(files) == (1 if limit else 2)
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="no space"):
        save(path, x, x - weights)
    assert set(tmp_path.iterdir()) == files
    assert_all_close(run_tfconv(path, weights), [weights * weights])


EXTREMES = np.array([-(2**31), -7, -6, 0, 6, 7, 2**31 - 1], "int32")


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (lambda x: x[:, None] // EXTREMES[EXTREMES != 0], EXTREMES),
        (tc.floor, EXTREMES),
        (tc.ceil, EXTREMES),
        (tc.round, EXTREMES),
        (lambda x: tc.pad(x, []), np.array(2, "float32")),
    ],
    ids=["floor_divide", "floor", "ceil", "round", "pad"],
)
def test_extreme_integers_and_scalars_keep_their_values(tmp_path, build, x):
    fed = tc.placeholder(x.dtype, x.shape)
    save(tmp_path / "model.onnx", fed, build(fed))
    (result,) = run_onnx_runtime(tmp_path / "model.onnx", x)
    np.testing.assert_array_equal(
        result, tc.Session("numpy").run(build(fed), {fed: x}), strict=True
    )
