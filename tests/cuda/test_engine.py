"""What is particular to the GPU engine. The shared tests cover its results."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfconv as tc
from tests import oracle
from tests.harness import Checker, compute
from tests.lowering.test_random_graphs import DEPTHS, SEEDS, check
from tests.oracle import FILTER_GRADIENT, FORWARD, INPUT_GRADIENT, Layer
from tests.processes import run_example_in
from tests.strategies import layers
from tests.test_accuracy import HAZARDS, with_hazards
from tests.training.support import Classifier, assert_same, batch, normal
from tfconv import train
from tfconv.engines.cuda import gpu, playback, source
from tfconv.lowering import rewrites
from tfconv.runtime import replay

pytestmark = pytest.mark.cuda

# One for each family of kernels, with tiles that are partly empty.
FAMILIES = {
    "dense": Layer((9, 8), (3, 3), 32, 24, batch=2),
    "stem": Layer((12, 11), (5, 5), 3, 17, strides=(2, 2)),
    "depthwise": Layer((9, 11), (3, 3), groups=5, depthwise=True),
    "phases": Layer((9, 12), (3, 5), 3, 16, strides=(2, 2)),
    "grouped": Layer((7, 6), (3, 3), 4, 3, groups=8),
    "signal": Layer((101,), (34,), channels_first=True),
}


@pytest.fixture
def session():
    return tc.Session("cuda")


@pytest.fixture
def device():
    return gpu.current()


@pytest.fixture
def recordings(monkeypatch):
    return calls_of(monkeypatch, replay, "playback")


@pytest.fixture(params=["launches", "graph"])
def either_playback(request, monkeypatch):
    monkeypatch.setattr(playback, "FEW_LAUNCHES", 10 if request.param == "launches" else 0)


@pytest.fixture
def to_device(session, device):
    return lambda array: device.publish(session._open().engine.import_array(array))


@pytest.fixture
def to_host(device):
    return lambda array: device.read(device.adopt(array, array.dtype, "a result"))


def calls_of(monkeypatch, device, method):
    calls, original = [], getattr(device, method)
    monkeypatch.setattr(device, method, lambda *given: calls.append(given) or original(*given))
    return calls


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_has_float32s_accuracy_and_the_same_bits_again(session, family):
    operands = (layer := FAMILIES[family]).normal_operands()
    for primitive in oracle.PRIMITIVES:
        result, again = (compute(session, layer, primitive, operands) for _ in range(2))
        exact = oracle.exact(layer, primitive, operands)
        assert np.linalg.norm(result - exact) < 1e-6 * np.linalg.norm(exact)
        np.testing.assert_array_equal(result, again)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("hazard", HAZARDS)
def test_a_hazard_reaches_only_the_windows_that_hold_it(session, family, hazard):
    layer = FAMILIES[family]
    Checker(session).check(layer, with_hazards(layer, hazard), [FORWARD, INPUT_GRADIENT])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_the_last_cell_reaches_only_the_weights_that_meet_it(session, family, value):
    operands = (layer := FAMILIES[family]).normal_operands()
    operands.x.flat[-1] = value
    Checker(session).check(layer, operands, [FILTER_GRADIENT])


def test_the_split_keeps_the_largest_values_and_every_nan(session):
    x = np.zeros((16, 16), "float32")
    x[0, 0], x[1, 0] = np.finfo("float32").min, np.array(0x7F800001, "uint32").view("float32")
    w = np.zeros((16, 16), "float32")
    w[0, 0] = 0.5
    fed = tc.placeholder("float32", x.shape)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(session.run(fed @ w, {fed: x}), x @ w, 1e-6)


def test_the_smallest_normal_factors_keep_their_low_halves(session):
    x, w = tc.placeholder("float32", [16, 16]), np.full((16, 16), 1e30, "float32")
    np.testing.assert_allclose(session.run(x @ w, {x: np.full(x.shape, 2e-38)}), 32e-8, 1e-5)


def test_integers_wrap_as_in_numpy(session):
    x = tc.placeholder("float32", [2])
    narrow = tc.cast(x, "uint8")
    np.testing.assert_array_equal(
        session.run([narrow, ~narrow], {x: [-1, 3]}), [[255, 3], [0, 252]]
    )


@pytest.mark.usefixtures("either_playback")
def test_weights_that_keep_changing_are_not_recorded_again(session, recordings):
    x, scale = tc.placeholder("float32", [2]), tc.variable(np.float32(1))
    compiled = session.compile([(x * (scale + 1))[::-1], scale], [x])
    for value in range(5):
        session.write({scale: value})
        product, read = compiled([1, 2])
        assert [*product, read] == [2 * value + 2, value + 1, value]
    assert len(recordings) == 2


def test_a_long_dense_sum_does_not_drift(session):
    x = tc.placeholder("float32", [1, 20_000])
    total = session.run(x @ np.ones((20_000, 1), "float32"), {x: np.full(x.shape, 0.1)})
    np.testing.assert_allclose(total, 2000, 5e-6)


@given(layer=layers(), constant_filter=st.booleans())
def test_64_bit_offsets(monkeypatch, layer, constant_filter):
    monkeypatch.setattr(source, "WIDE_FROM", 0)
    Checker(tc.Session("cuda")).check(layer, constant_filter=constant_filter)


@st.composite
def narrow_layers(draw):
    """Those whose groups, or whose input gradient's phases, share a tile."""
    rank, groups = draw(st.integers(1, 2)), draw(st.sampled_from([1, 1, 4, 6]))
    extents, taps, strides = (
        draw(st.tuples(*[st.integers(*bounds)] * rank)) for bounds in ((5, 9), (1, 5), (1, 3))
    )
    return Layer(
        extents, taps, draw(st.integers(2, 5)), draw(st.integers(2, 5)) if groups > 1 else 16,
        groups, strides=strides, padding=draw(st.sampled_from(["SAME", "VALID"])),
        channels_first=draw(st.booleans()), dtype=draw(st.sampled_from(["float32", "float16"])),
    )  # fmt: skip


@given(layer=narrow_layers(), hazard=st.sampled_from(["nan", "infinity"]))
def test_the_members_of_a_bundle_keep_their_hazards_to_themselves(session, layer, hazard):
    Checker(session).check(layer, primitives=[FILTER_GRADIENT])
    Checker(session).check(layer, with_hazards(layer, hazard), [FORWARD, INPUT_GRADIENT])


@given(SEEDS, DEPTHS)
def test_random_networks_and_their_gradients(session, seed, depth):
    check(session, rewrites.OPTIONAL, seed, depth)


def test_training_is_one_graph_and_its_variables_stay_on_the_device(monkeypatch, session, device):
    built = Classifier.build()
    ours, reference = (
        built.graph(train.SGD(0.1, 0.9), session=each) for each in (session, tc.Session("numpy"))
    )
    assert_same(ours.step(batch()), reference.step(batch()), 1e-4)
    captures, reads = (calls_of(monkeypatch, device, method) for method in ("capture", "read"))
    for seed in range(1, 3):
        assert_same(ours.step(batch(seed)), reference.step(batch(seed)), 1e-4)
    assert not captures
    assert {each.shape for (each,) in reads} <= {(), (8,), (8, 3)}  # loss, labels and logits
    for graph in (ours, reference):
        graph.learning_rate = 0.5
        graph.set_weights({"head/bias": [1, 2, 3]})
        graph.step(batch())
    assert_same(ours.predict(batch()), reference.predict(batch()), 1e-3)
    assert_same(ours.weights(), reference.weights(), 1e-3)


@pytest.mark.usefixtures("either_playback")
@pytest.mark.parametrize("function", [lambda x: x, tc.relu, lambda x: tc.relu(x)[::-1]])
def test_results_stay_where_the_feeds_were(
    monkeypatch, session, device, to_device, to_host, function
):
    x, values = tc.placeholder("float32", [None]), [normal(5, seed=seed) for seed in range(2)]
    compiled, feeds = session.compile(function(x), [x]), list(map(to_device, values))
    reads = calls_of(monkeypatch, device, "read")
    results = list(map(compiled, feeds))
    assert not reads
    for result, value, feed in zip(results, values, feeds, strict=True):
        np.testing.assert_array_equal(to_host(result), compiled(value), strict=True)
        assert len({device.adopt(each, x.dtype, "").address for each in (result, feed)}) == 2


def test_jit_and_a_training_graph_take_arrays_on_the_device(session, to_device, to_host):
    scaled = tc.jit(lambda x, factor: x * factor, session=session)
    np.testing.assert_array_equal(to_host(scaled(to_device(normal(3)), 2)), 2 * normal(3))
    x, w = tc.placeholder("float32", [3], "x"), tc.variable(np.float32(0), "w")
    graph = train.TrainingGraph(x, loss=w * x, optimizer=train.SGD(1), session=session)
    feeds = {"x": to_device(np.ones(3, "float32"))}
    graph.step(feeds)
    graph.forward(feeds)
    graph.gradient()
    graph.update()
    assert graph.weights() == {"w": -6}


@pytest.fixture
def regressions(session):
    """One graph on the GPU and one on the reference engine, and a data set for them."""
    x, y = tc.placeholder("float32", [None, 5], "x"), tc.placeholder("float32", [None, 2], "y")
    w = tc.variable(normal(5, 2), "w")
    loss = train.losses.mean_squared_error(tc.tanh(x @ w), y)
    graphs = [
        train.TrainingGraph(x, labels=y, loss=loss, optimizer=train.SGD(0.1), session=each)
        for each in (session, tc.Session("numpy"))
    ]
    return *graphs, {"x": normal(6, 5, seed=1), "y": normal(6, 2, seed=2)}


@pytest.mark.parametrize("on_device", [False, True])
def test_three_calls_bring_back_only_what_they_return(
    monkeypatch, device, to_device, to_host, regressions, on_device
):
    ours, reference, data = regressions
    feeds = {name: to_device(array) for name, array in data.items()} if on_device else data
    reads = calls_of(monkeypatch, device, "read")
    for _ in range(2):
        found = ours.forward(feeds) | ours.gradient()
        expected = reference.forward(data) | reference.gradient()
        ours.update()
        reference.update()
    data_read = [each.shape for (each,) in reads if each.dtype.kind == "f"]  # the rest are sizes
    assert data_read == [(), (5, 2)] * 2 * (not on_device)
    assert_same({k: to_host(v) if on_device else v for k, v in found.items()}, expected, 1e-5)
    assert_same(ours.weights(), reference.weights(), 1e-5)


def test_fit_step_async_and_write_take_arrays_on_the_device(
    monkeypatch, device, to_device, regressions
):
    ours, reference, data = regressions
    reads = calls_of(monkeypatch, device, "read")
    histories = []
    for graph, place in ((ours, to_device), (reference, np.array)):
        feeds = {name: place(array) for name, array in data.items()}
        graph.set_weights({"w": place(normal(5, 2, seed=3))})
        graph.step_async(feeds).result()
        histories.append(graph.fit(feeds, 2, 3, validation=feeds, progress=False))
    assert {each.shape for (each,) in reads} == {()}  # losses, and the count of steps
    assert_same(*histories, 1e-5)
    assert_same(ours.weights(), reference.weights(), 1e-5)


def test_a_written_variable_is_a_copy_of_the_devices_array(session, device, to_device):
    v, given = tc.variable(np.zeros(3)), to_device(normal(3))
    session.write({v: given})
    device.write(device.adopt(given, None, ""), np.ones(3, "float32"))
    with pytest.raises(tc.ShapeError, match=r"has shape \[4\]"):
        session.write({v: to_device(normal(4))})
    np.testing.assert_array_equal(session.run(v), normal(3))


def test_a_bad_index_is_refused_and_changes_no_variable(session):
    indices, total = tc.placeholder("int64", [2]), tc.variable(np.zeros(2))
    step = session.compile(tc.assign_add(total, tc.gather(np.arange(3.0), indices * 2)), [indices])
    step([0, 1])
    with pytest.raises(tc.ShapeError, match="index 4000"):
        step([1, 2000])
    np.testing.assert_array_equal(step([1, 1]), [2, 4])


def test_exhausted_memory_loses_no_variable(session):
    sizes, total = tc.placeholder("int64", [1]), tc.variable(0.0)
    x = tc.placeholder("float64", [1])
    step = session.compile([tc.assign_add(total, 1), tc.broadcast_to(x, sizes)], [x, sizes])
    step([1], [2])
    with pytest.raises(tc.OutOfMemoryError):
        step([1], [2**37])
    assert step([1], [2])[0] == 2


def test_only_the_latest_programs_keep_their_memory(session, recordings):
    x = tc.placeholder("float32", [None])
    compiled = session.compile(tc.relu(x)[::-1], [x])
    for length in range(2, 14):
        compiled(np.ones(length))
    assert (compiled(np.ones(13)).sum(), len(recordings)) == (13, 12)
    assert (compiled(np.ones(2)).sum(), len(recordings)) == (2, 13)


def test_short_programs_do_not_evict_a_graph(session, recordings):
    x = long = tc.placeholder("float32", [None])
    for _ in range(playback.FEW_LAUNCHES):
        long = tc.relu(long)[::-1]
    session.run(long, {x: np.ones(2)})
    for length in range(2, 14):
        session.run(tc.relu(x), {x: np.ones(length)})
    assert (session.run(long, {x: np.ones(2)}).sum(), len(recordings)) == (2, 13)


def test_the_example_in_the_docs_runs():
    assert run_example_in("gpu.md")["run"].session


def test_a_dtype_that_it_lacks_is_refused_by_name(session):
    x = tc.placeholder("float32", [1])
    with pytest.raises(tc.DTypeError, match="lacks complex64"):
        session.run(tc.cast(x, "complex64"), {x: [1]})


@pytest.mark.parametrize("dtype", ["int8", "int32", "complex128", "bfloat16"])
def test_so_is_a_convolution_of_one(session, dtype):
    ones = tc.constant(np.ones((1, 1, 1), bool), dtype)
    with pytest.raises(tc.DTypeError, match=f"lacks {dtype}"):
        session.run(tc.conv1D(ones, ones))
