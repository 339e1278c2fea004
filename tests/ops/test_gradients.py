import functools
import inspect

import numpy as np
import pytest

import tfconv as tc
from tests.ops.support import check_gradients, normal, placeholders
from tfconv.graph.op import Op
from tfconv.graph.tensor import ordered
from tfconv.ops.elementwise import GRADIENTS, Elementwise
from tfconv.ops.functions import FUNCTIONS

IMAGE = (2, 4, 5, 4)
SMOOTH = ["negative", "abs", "sign", "floor", "ceil", "round", "exp", "erf", "erfc", "sigmoid"]
SMOOTH += ["tanh", "relu", "relu6", "leaky_relu", "gelu", "silu", "hard_swish", "square"]
SMOOTH += ["softmax", "log_softmax", "reduce_sum", "reduce_mean", "reduce_max", "transpose"]
PAIRED = ["add", "subtract", "multiply", "divide", "floor_divide", "mod", "maximum", "minimum"]

# Each function with the shapes of its operands.
CASES = {
    **{name: (getattr(tc, name), (3, 4)) for name in SMOOTH},
    **{name: (getattr(tc, name), (3, 1), (2, 1, 4)) for name in PAIRED},
    "same rank": (tc.multiply, (3, 1), (1, 4)),
    "complex": (lambda x: abs(tc.conj(tc.exp(tc.cast(x, "complex128") * 1j)) + 2j), (5,)),
    "roots and logs": (lambda x: tc.sqrt(abs(x)) + tc.log(abs(x)) + tc.log1p(abs(x)), (5,)),
    "pow": (lambda x, y: (1 + abs(x)) ** y + x**3, (3, 1), (4,)),
    "where": (lambda x, y: tc.where(normal(2, 3, 1) > 0, x, y), (3, 4), ()),
    "cast": (lambda x: tc.cast(x, "float64"), (3,)),
    "reduce_min": (lambda x: tc.reduce_min(x, [0, 2], keepdims=True), (2, 3, 4)),
    "matmul": (tc.matmul, (2, 1, 3, 4), (5, 4, 2)),
    "matmul a": (functools.partial(tc.matmul, transpose_a=True), (4, 3), (4, 2)),
    "matmul b": (functools.partial(tc.matmul, transpose_b=True), (2, 3, 4), (2, 4)),
    "matmul ab": (lambda a, b: tc.matmul(a, b, True, True), (4, 3), (2, 4)),
    "matmul vector": (tc.matmul, (4,), (4, 2)),
    "permute": (lambda x: tc.reshape(tc.transpose(x, [1, 2, 0]), [2, -1]), (2, 3, 4)),
    "concat": (lambda x, y: tc.concat([x, y, x], 1), (2, 3), (2, 1)),
    "slice": (lambda x: x[1:, ::-2, None, 1, 1:3], IMAGE),
    "empty slice": (lambda x: x[2:1], (3, 2)),
    "gather": (lambda x: tc.gather(x, [[0, -1], [2, 0]], 1), (2, 3, 2)),
    "pad": (lambda x, fill: tc.pad(x, [(1, 2), (-1, 1)], constant_values=fill), (2, 3), ()),
    "pad reflect": (lambda x: tc.pad(x, [(1, 4), (0, 2)], "reflect"), (3, 2)),
    "broadcast_to": (lambda x: tc.broadcast_to(x, [2, 3, 4]), (3, 1)),
    "max_pool": (lambda x: tc.max_pool(x, (3, 2), (1, 2), "SAME", dilations=(1, 2)), IMAGE),
    "max_pool first": (lambda x: tc.max_pool(x, 3, 2, 1, "NCW"), (2, 3, 7)),
    "avg_pool": (lambda x: tc.avg_pool(x, 3, 2, "SAME"), IMAGE),
    "resize": (lambda x: tc.resize(x, (7, 3)), IMAGE),
    "batch_norm": (lambda x, m, v: tc.batch_norm(x, m, v * v, m, v), IMAGE, (4,), (4,)),
    "training": (lambda x, s: tc.batch_norm(x, scale=s, training=True), IMAGE, (4,)),
    "group_norm": (lambda x, b: tc.group_norm(x, 2, b, b, data_format="NCHW"), IMAGE, (4,)),
}

FAMILIES = {
    "conv1D": ("BackpropInput", "BackpropFilter", (2, 7, 4), (3, 2, 6)),
    "conv2D": ("BackpropInput", "BackpropFilter", (2, 6, 5, 4), (3, 2, 2, 2)),
    "depthwiseConv2dNative": ("BackpropInput", "BackpropFilter", (1, 6, 5, 2), (3, 2, 2, 3)),
    "conv3D": ("BackpropInputV2", "BackpropFilterV2", (1, 5, 3, 4, 2), (2, 3, 2, 2, 1)),
    "conv": ("_backprop_input", "_backprop_filter", (1, 3, 2, 3, 2, 1), (2, 1, 2, 2, 1, 2)),
}


@pytest.fixture(scope="module")
def reference():
    return tc.Session(engine="numpy")


def operands(shapes):
    return [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_rules_match_finite_differences(reference, name, known):
    function, *shapes = CASES[name]
    check_gradients(reference, function, operands(shapes), known, 3 if "pool" in name else 2)


@pytest.mark.parametrize(
    ("known", "options"),
    [
        (False, {"padding": "SAME"}),
        (True, {"padding": 2, "boundary": "reflect", "data_format": "CHANNEL_FIRST"}),
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_convolutions_to_second_order(reference, family, known, options):
    *suffixes, x_shape, w_shape = FAMILIES[family]
    x, w = operands([x_shape, w_shape])
    rank = x.ndim - 2
    if "data_format" in options:
        x = np.moveaxis(x, -1, 1)
    options = {**options, "strides": (2, 1, 2, 1)[:rank], "dilations": (2, 3, 1, 1)[:rank]}
    forward, for_input, for_filter = (
        functools.partial(getattr(tc, family + suffix), **options) for suffix in ("", *suffixes)
    )
    dy = normal(*forward(x, w).shape)
    cases = [
        (forward, [x, w]),
        (functools.partial(for_input, x.shape), [w, dy]),
        (lambda a, g: for_filter(a, w.shape, g), [x, dy]),
    ]
    if family == "conv":
        cases.append((functools.partial(tc.conv_transpose, **options), [dy, w]))
    if family == "conv3D":
        version_1 = (tc.conv3DBackpropInput, tc.conv3DBackpropFilter)
        cases += [(functools.partial(builder, **options), [x, w, dy]) for builder in version_1]
    for function, arrays in cases:
        check_gradients(reference, function, arrays, known)


def op_classes(base=Op):
    for op_type in base.__subclasses__():
        yield from op_classes(op_type)
        # attrs replaces each class by one with slots, and the original may linger.
        current = getattr(inspect.getmodule(op_type), op_type.__name__, None) is op_type
        if current and not inspect.isabstract(op_type):
            yield op_type


def test_every_op_has_a_rule_that_is_tested():
    used = set()
    for function, *shapes in CASES.values():
        inputs = placeholders(operands(shapes), known=False)
        first = tc.gradients(tc.square(function(*inputs)), inputs)
        used |= {node.op for node in ordered(g.node for g in first + tc.gradients(first, inputs))}
        used |= {node.op for node in ordered([function(*inputs).node])}
    # Fused ops exist only after lowering, state has no gradient, and an LSTM only a first one.
    families = {"tfconv.ops.fused", "tfconv.ops.state", "tfconv.ops.recurrence"}
    smooth = {
        op_type
        for op_type in op_classes()
        if op_type.differentiable
        and op_type.__module__.startswith("tfconv.ops.")
        and op_type.__module__ not in families
    }
    assert not [op for op in smooth if (op.gradient, op.gradients) == (Op.gradient, Op.gradients)]
    untested = {op_type.__name__ for op_type in smooth - set(map(type, used))}
    marks = {"Passthrough", "InTraining", "SameShape"}  # the tests of training go through these
    assert untested - marks == {"Convert", "ConvTranspose", "ConvBackpropFilter", "Lstm"}

    discrete = ("less", "equal", "not_equal", "logical", "bitwise", "invert")
    assert set(GRADIENTS) == {name for name in FUNCTIONS if not name.startswith(discrete)}
    assert set(map(Elementwise, GRADIENTS)) <= used


def test_a_promoted_argument_gets_a_gradient_of_its_own_dtype(session):
    slope = tc.jit(lambda x, y: tc.gradients(x * y, x), session=session)
    np.testing.assert_array_equal(
        slope(np.float32([1]), np.float64([3])), np.float32([3]), strict=True
    )


def test_the_haskell_convolution_gradients(session):
    w = np.ones((2, 2, 1, 1), "float32")
    one, twos = tc.constant(w[:1, :1]), tc.constant(np.full((1, 2, 2, 1), 2, "float32"))
    for builder in (tc.conv2DBackpropInput, tc.depthwiseConv2dNativeBackpropInput):
        assert session.run(tc.gradients(builder([1, 2, 2, 1], w, one), one)).item() == 4
    gradient = session.run(tc.gradients(tc.depthwiseConv2dNative(twos, w), twos))
    assert gradient.ravel().tolist() == [1, 1, 1, 1]


def test_the_haskell_scalar_gradients(session):
    x, b, one = tc.constant(3.0), tc.constant(4.0), tc.constant(1.0)
    assert session.run(tc.gradients(x * x + b, [x, b])) == [6, 1]
    assert session.run(tc.gradients(x, {"x": x, "b": b})) == {"x": 1, "b": 0}
    squared = one * one
    assert session.run(tc.gradients(squared * squared, one)) == 4


@pytest.mark.large
def test_the_haskell_regression(session):
    x = np.random.default_rng(0).random(100, "float32")
    w, b = tc.placeholder("float32", []), tc.placeholder("float32", [])
    dw, db = tc.gradients(tc.square(x * w + b - (3 * x + 8)), [w, b])
    step, fitted = session.compile([w - 0.001 * dw, b - 0.001 * db], [w, b]), [0, 0]
    for _ in range(1000):
        fitted = step(*fitted)
    np.testing.assert_allclose(fitted, [3, 8], atol=0.001)


def test_grad_ys_weight_each_y(session):
    x = tc.constant([1.0, 2.0])
    for weights in ([3, 4], [np.array([3, 4])], tc.constant([3.0, 4.0])):
        assert session.run(tc.gradients(x * x, x, weights)).tolist() == [6, 16]
    gradient = tc.gradients({"a": x * x, "b": [x, x]}, x, {"b": [None, 10], "a": [1, 0]})
    assert session.run(gradient).tolist() == [13, 11]


def test_corners_and_stopped_paths(session):
    x = tc.constant([0.0, 6.0, 6.0])
    for y, expected in [
        (tc.relu6(x), [0, 0, 0]),
        (tc.clip(x, 0, 6), [1, 1, 1]),
        (tc.reduce_max(x), [0, 0.5, 0.5]),
        (x**0, [0, 0, 0]),
        (tc.stop_gradient(x) * x, [0, 6, 6]),
        (tc.cast(tc.cast(x, "int32"), "float64"), [0, 0, 0]),
    ]:
        assert session.run(tc.gradients(y, x)).tolist() == expected


@pytest.mark.parametrize("function", [tc.relu, tc.sigmoid, tc.tanh, tc.exp, tc.sqrt])
def test_activations_are_differentiated_from_their_output(function):
    x = tc.placeholder("float32", [None])
    y = function(x)
    assert x.node not in ordered([tc.gradients(y, x).node], cut={y})


def test_the_gradient_of_a_wide_concat_grows_linearly():
    def size(count):
        parts = [tc.placeholder("float32", [None]) for _ in range(count)]
        return len(ordered(each.node for each in tc.gradients(tc.concat(parts), parts)))

    assert size(200) < 2.1 * size(100)


def test_a_deep_graph_with_shared_paths(reference):
    y = x = tc.constant(np.ones(100))
    for _ in range(1000):
        y = (y + y) * 0.5
    assert (reference.run(tc.gradients(y, x)) == 1).all()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: tc.gradients(x, np.ones(2)), tc.ArgumentTypeError, "xs must be tensors"),
        (lambda x: tc.gradients(x > 0, x), tc.DTypeError, "floating-point"),
        (lambda x: tc.gradients(x, x, np.ones(3)), tc.ShapeError, r"grad_ys has shape \[3\]"),
        (lambda x: tc.gradients([x, x], x, [None]), tc.ArgumentError, "nested like ys"),
        (lambda x: tc.gradients(tc.cast(x, "complex64"), x), tc.DTypeError, "needs grad_ys"),
        (lambda x: tc.gradients(abs(tc.sign(tc.cast(x, "F"))), x), tc.DTypeError, "sign .* none"),
    ],
)
def test_mistakes_are_explained(build, error, message):
    with pytest.raises(error, match=message):
        build(tc.placeholder("float32", [2]))
