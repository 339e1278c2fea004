"""Complex, bfloat16 and integer convolutions, beside the float64 oracle."""

import attrs
import dask.array as da
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfconv as tc
from tests import oracle
from tests.harness import LARGE_LAYERS, build, tolerance
from tests.oracle import FILTER_GRADIENT, FORWARD, INPUT_GRADIENT, PRIMITIVES, Layer, Operands
from tests.strategies import layers
from tfconv import distributed, nn, train
from tfconv.interop import graphdef, onnx

pytestmark = pytest.mark.host

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# The two operands of each primitive. The backprops conjugate the first.
FACTORS = {FORWARD: ("w", "x"), INPUT_GRADIENT: ("w", "dy"), FILTER_GRADIENT: ("x", "dy")}
INTEGERS = {
    ("uint8", "int8"): "int32",
    ("int8", "uint8"): "int32",
    ("uint8", "uint8"): "int32",
    ("int16", "uint16"): "int64",
    ("int32", "int32"): "int32",
    ("int64", "int64"): "int64",
}
# One for each algorithm that integers can take.
ALGORITHMS = {
    "dense": Layer((9, 11), (3, 3), 34, 20, batch=2),
    "dots": Layer((15, 14), (3, 3), 64, 2, batch=2),
    "stem": Layer((23, 22), (7, 7), 3, 16, strides=(2, 2), channels_first=True),
    "depthwise": Layer((12, 13), (3, 3), groups=19, depthwise=True, batch=2),
    "rows": Layer((40, 70), (5, 5), 2, 1, batch=4),
    "fft": LARGE_LAYERS["long-signal"],
}


def run(session, layer, primitive, operands, constant_filter=True):
    fed = [tc.placeholder(array.dtype, array.shape) for array in operands]
    x, w, dy = fed
    result = build(layer, primitive, (x, operands.w if constant_filter else w, dy))
    return session.run(result, dict(zip(fed, operands, strict=True)))


def shapes(layer):
    return layer.input_shape, layer.filter_shape, layer.output_shape


def real_product(layer, primitive, first, second):
    operands = Operands(*map(np.zeros, shapes(layer)))
    parts = dict(zip(FACTORS[primitive], (first, second), strict=True))
    return oracle.exact(layer, primitive, operands._replace(**parts))


def digits_of(array):
    """Digits that are small enough for the oracle's float64, modulo 2**64."""
    return [(array.astype("int64") >> shift) & 0xFFFF for shift in range(0, 64, 16)]


def check_integers(session, layer, dtypes, constant_filter=True):
    random = np.random.default_rng(0)
    for primitive in PRIMITIVES:
        types = dict.fromkeys(Operands._fields, dtypes[0]) | {FACTORS[primitive][1]: dtypes[1]}
        operands = Operands(
            *(
                random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
                for dtype, shape in zip(types.values(), shapes(layer), strict=True)
            )
        )
        first, second = (getattr(operands, name) for name in FACTORS[primitive])
        if first.itemsize <= 2:
            expected = real_product(layer, primitive, first, second).astype("int64")
        else:
            expected = sum(
                real_product(layer, primitive, a, b).astype("int64") << 16 * (i + j)
                for i, a in enumerate(digits_of(first))
                for j, b in enumerate(digits_of(second)[: first.itemsize // 2 - i])
                if i < first.itemsize // 2
            )
        actual = run(session, layer, primitive, operands, constant_filter)
        np.testing.assert_array_equal(actual, expected.astype(INTEGERS[dtypes]), strict=True)


@pytest.mark.parametrize("session_options", ["numpy", "auto"], indirect=True)
@given(layers(), st.sampled_from(list(INTEGERS)), st.booleans())
def test_integers_are_exact_and_wrap(session, layer, dtypes, constant_filter):
    check_integers(session, layer, dtypes, constant_filter)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("dtypes", [("uint8", "int8"), ("int32", "int32")], ids="-".join)
def test_integers_in_each_algorithm(algorithm, dtypes):
    check_integers(tc.Session(), ALGORITHMS[algorithm], dtypes)


@pytest.mark.parametrize("name", ["3x3-float64", "long-signal"])
def test_16_bit_integers_through_transforms(name):
    check_integers(tc.Session(), LARGE_LAYERS[name], ("int16", "uint16"))


@pytest.mark.parametrize(
    ("value", "dtype", "channels", "total"),
    [
        (127, "int8", 11_111, 179_209_319),
        (255, "uint8", 40_000, 255 * 255 * 40_000 - 2**32),
        (65_535, "uint16", 3_000_001, 65_535**2 * 3_000_001),
        (-(2**63), "int64", 3, 0),
    ],
)
def test_long_integer_sums(value, dtype, channels, total):
    x = np.full((1, 1, channels), value, dtype)
    assert tc.evaluate(tc.conv1D(x, x.reshape(1, -1, 1))).item() == total


def check_complex(checker, layer, dtype, constant_filter=True):
    real = attrs.evolve(layer, dtype=np.finfo(dtype).dtype.name)
    pairs = zip(real.normal_operands(0), real.normal_operands(1), strict=True)
    operands = Operands(*(a + 1j * b for a, b in pairs))
    for primitive in PRIMITIVES:
        a, b = (getattr(operands, name) for name in FACTORS[primitive])
        a = a if primitive == FORWARD else a.conj()
        expected = sum(
            real_product(layer, primitive, p, q) * 1j ** (i + j)
            for i, p in enumerate((a.real, a.imag))
            for j, q in enumerate((b.real, b.imag))
        )
        actual = run(checker.session, layer, primitive, operands, constant_filter)
        assert (actual.dtype, actual.shape) == (dtype, expected.shape)
        scale = oracle.error_scale(layer, primitive, operands)
        assert np.all(
            abs(actual - expected) <= 2 * tolerance(real.dtype, checker.algorithm) * scale
        )


@given(layers(), st.sampled_from(["complex64", "complex128"]), st.booleans())
def test_complex_backprops_are_the_conjugate_adjoints(checker, layer, dtype, constant_filter):
    check_complex(checker, layer, dtype, constant_filter)


@pytest.mark.parametrize("session_options", ["auto"], indirect=True)
@pytest.mark.parametrize("name", ["3x3-channels-first", "large-kernel"])
def test_complex_through_transforms(checker, name):
    check_complex(checker, LARGE_LAYERS[name], "complex64")


def test_complex_gradients_are_those_of_the_real_and_imaginary_parts():
    random, session = np.random.default_rng(0), tc.Session()
    values = [random.normal(size=(*shape, 2)) @ [1, 1j] for shape in [(1, 6, 2), (3, 2, 2)]]
    x, w = tensors = [tc.placeholder("complex128", value.shape) for value in values]
    y = tc.conv1D(x, w, padding="SAME", boundary="reflect")
    back = tc.conv1DBackpropInput(tc.shape(x), w, y, padding="SAME")
    dw = tc.conv1DBackpropFilter(x, tc.shape(w), tc.exp(y / 9), padding="SAME")
    loss = tc.reduce_sum(abs(tc.conj(back) @ dw[0] * x - 1j) ** 2) + tc.cast(y[0, 0, 0], "float64")
    gradients = session.run(tc.gradients(loss, tensors), dict(zip(tensors, values, strict=True)))
    steps = [1e-7 * random.normal(size=(*value.shape, 2)) @ [1, 1j] for value in values]
    after, before = (
        session.run(loss, {t: v + sign * s for t, v, s in zip(tensors, values, steps, strict=True)})
        for sign in (1, -1)
    )
    assert (after - before) / 2 == pytest.approx(sum(map(np.vdot, gradients, steps)).real, 1e-6)


def check_bfloat16(session, layer, constant_filter=True):
    operands = Operands(*(array.astype(BFLOAT16) for array in layer.normal_operands()))
    for primitive in PRIMITIVES:
        actual = run(session, layer, primitive, operands, constant_filter)
        expected = oracle.exact(layer, primitive, operands)
        wide = Operands(*(array.astype("float64") for array in operands))
        slack = 1e-4 * oracle.error_scale(layer, primitive, wide)
        assert actual.dtype == BFLOAT16
        assert np.all(abs(actual.astype("float64") - expected) <= abs(expected) / 256 + slack)


@pytest.mark.parametrize("session_options", ["numpy", "auto"], indirect=True)
@given(layers(), st.booleans())
def test_bfloat16_is_rounded_once(session, layer, constant_filter):
    check_bfloat16(session, layer, constant_filter)


@pytest.mark.parametrize("name", ["3x3", "long-signal"])
def test_bfloat16_through_transforms(name):
    check_bfloat16(tc.Session(), LARGE_LAYERS[name])


def test_bfloat16_converts_as_ml_dtypes_does():
    upper = np.arange(1 << 16, dtype="uint32") << 16
    singles = (upper[:, None] | np.array([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")).view("f4")
    there_and_back = tc.jit(lambda x: tc.cast(tc.cast(x, "bfloat16"), "float32"))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            there_and_back(singles), singles.astype(BFLOAT16).astype("f4")
        )


def test_a_network_trains_in_bfloat16_as_on_the_reference():
    random = np.random.default_rng(0)
    x, label = (
        tc.placeholder("bfloat16", [None, 8, 8, 2], "x"),
        tc.placeholder("int64", [None], "y"),
    )
    steps = [nn.Convolution(4, 3), nn.BatchNorm(), tc.relu, lambda x: tc.max_pool(x, 2)]
    hidden = nn.Sequential([*steps, nn.flatten], seed=0)(x, training=True)
    w = tc.variable((random.normal(size=(hidden.shape[1], 512)) / 8).astype(BFLOAT16), "w")
    loss = train.losses.softmax_cross_entropy(hidden @ w, label)
    feeds = {"x": random.normal(size=(6, 8, 8, 2)), "y": np.arange(6)}
    histories = []
    for engine in ("cpu", "numpy"):
        graph = train.TrainingGraph(
            x, labels=label, loss=loss, optimizer=train.SGD(0.3), session=tc.Session(engine)
        )
        histories.append([graph.step(feeds)["loss"] for _ in range(4)])
        assert graph.weights()["w"].dtype == BFLOAT16
    np.testing.assert_allclose(*histories, 0.03)
    assert histories[0][-1] < 0.7 * histories[0][0]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "complex64", BFLOAT16], ids=str)
def test_boundaries_hold_for_every_dtype(dtype):
    x, w = np.arange(5).reshape(1, 5, 1), np.array([1, 2, 3]).reshape(3, 1, 1)

    def all_three(x, w):
        options = {"padding": "SAME", "boundary": "wrap"}
        dx = tc.conv1DBackpropInput(x.shape, w, x, **options)
        dw = tc.conv1DBackpropFilter(x, w.shape, x, **options)
        return tc.evaluate([tc.conv1D(x, w, **options), dx, dw])

    results = all_three(x.astype(dtype), w.astype(dtype))
    for actual, expected in zip(results, all_three(x * 1.0, w * 1.0), strict=True):
        assert actual.dtype == results[0].dtype
        np.testing.assert_array_equal(actual.astype("complex128"), expected)


@pytest.mark.parametrize("source", ["int8", "uint8", "uint16", "int32", "uint64"])
def test_integers_are_cast_as_by_numpy(source):
    limits = np.iinfo(source)
    x = np.random.default_rng(0).integers(limits.min, limits.max, 87, source, True)
    fed, targets = tc.placeholder(source, [87]), ["int8", "uint16", "int64", "float16", "float32"]
    results = tc.evaluate([tc.cast(fed, target) for target in targets], {fed: x})
    for target, result in zip(targets, results, strict=True):
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(result, x.astype(target), strict=True)


@pytest.mark.parametrize("dtype", ["bool", "uint32", "uint64"])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(tc.DTypeError, match=f"input is {dtype}, but"):
        tc.conv1D(np.ones((1, 1, 1), dtype), np.ones((1, 1, 1), dtype))


@pytest.mark.parametrize("dtype", ["uint8", "int32", "complex64", BFLOAT16], ids=str)
def test_dask_arrays_of_every_dtype(dtype):
    array = (np.arange(60).reshape(1, 30, 2) % 11).astype(dtype)
    if dtype == "complex64":
        array.imag = array.real[:, ::-1]
    x = tc.placeholder(dtype, array.shape)
    y = tc.conv1D(x, array[0, :4, :, None], padding="SAME", boundary="wrap")
    fetches = [y, tc.conv1DBackpropFilter(x, [3, 2, 2], x, padding="SAME")]
    lazy = distributed.evaluate(fetches, {x: da.from_array(array, (1, 7, 2))})
    for tiled, untiled in zip(lazy, tc.evaluate(fetches, {x: array}), strict=True):
        np.testing.assert_array_equal(tiled.compute(), untiled, strict=True)


@pytest.mark.parametrize("dtype", ["complex64", BFLOAT16], ids=str)
def test_checkpoints_hold_them(tmp_path, dtype):
    first, second = tc.Session(), tc.Session()
    v = tc.variable(np.zeros(3, dtype), "v")
    first.write({v: [1, 2.5, 3]})
    train.save_checkpoint(tmp_path / "file", first, [v])
    train.load_checkpoint(tmp_path / "file", second, [v])
    np.testing.assert_array_equal(second.run(v), np.array([1, 2.5, 3], dtype), strict=True)


@pytest.mark.parametrize("dtype", ["int8", "complex64", BFLOAT16], ids=str)
def test_exporters_refuse_what_their_formats_lack(tmp_path, dtype):
    x = tc.placeholder(dtype, [1, 3, 3, 1])
    y = tc.conv2D(x, np.ones((1, 1, 1, 1), dtype))
    with pytest.raises(onnx.UnsupportedError, match=f"(?i){dtype}|integers"):
        onnx.save(tmp_path / "file", x, y)
    with pytest.raises(graphdef.UnsupportedError, match=str(dtype)):
        graphdef.as_graph_def(y)
