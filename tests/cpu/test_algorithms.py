"""Each algorithm, forced, against the oracle."""

import collections

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tfconv as tc
from tests import harness
from tests.cpu.forcing import (
    ALGORITHMS,
    FOLDING,
    forced_session,
    layers_for,
    machines,
    promise_of,
    suitable,
)
from tests.harness import Checker
from tests.oracle import PRIMITIVES, Layer
from tfconv.engines.cpu import convolutions, memory
from tfconv.engines.cpu.fourier import kernels

each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def plant(array, layer, kind, random):
    """Spoil a few cells or a region of an input or an output."""
    cells = layer.channels_last(array)
    if kind in ("zero region", "faint region"):
        starts = [random.integers(extent) for extent in cells.shape[:-1]]
        region = tuple(slice(start // 2, start + 9) for start in starts)
        cells[region] *= 0 if kind == "zero region" else 10 ** -random.uniform(0.3, 3.5)
    elif abs(kind) != 1e30 or array.dtype != np.float16:
        for _ in range(3):
            cells[tuple(random.integers(extent) for extent in cells.shape)] = kind


@each_algorithm
@settings(max_examples=max(settings().max_examples // 2, 5))
@given(data=st.data())
def test_planted_values_stay_local_at_any_thread_count(algorithm, data):
    layer = data.draw(layers_for(algorithm))
    machine = data.draw(st.sampled_from(["host", "cramped"]))
    pick, seed = data.draw(st.integers(0, 3)), data.draw(st.integers(0, 1000))
    sessions = [forced_session(algorithm, machine, threads, pick) for threads in (1, 5)]
    random = np.random.default_rng(seed)
    for kind in (np.nan, np.inf, 1e30, -9999, "zero region", "faint region"):
        for primitive in PRIMITIVES:
            operands = layer.normal_operands(seed)
            plant(operands.dy if primitive == "input_gradient" else operands.x, layer, kind, random)
            if layer.dtype == "float16" and kind == -9999:
                operands.w[...] /= 16
                operands.dy[...] /= 16
            alone, shared = (harness.compute(s, layer, primitive, operands) for s in sessions)
            harness.assert_accurate(alone, layer, primitive, operands, promise_of(algorithm))
            harness.assert_same_bits(shared, alone)


@pytest.mark.parametrize("machine", ["host", "cramped"])
@pytest.mark.parametrize("channels_first", [False, True])
def test_a_fed_filter_in_sections_keeps_its_bits_at_any_thread_count(machine, channels_first):
    layer = suitable("Winograd", in_channels=70, out_channels=150, channels_first=channels_first)
    x, w, dy = operands = layer.normal_operands()
    plant(x, layer, "faint region", np.random.default_rng(0))
    w[..., 140] *= np.eye(3)[..., None]  # so that the last section has a verdict of its own
    sessions = [forced_session("Winograd", machine, threads, pick=1) for threads in (1, 5)]
    alone, shared = (Checker(s).check(layer, operands, constant_filter=False) for s in sessions)
    for first, second in zip(alone, shared, strict=True):
        harness.assert_same_bits(first, second)
    fed = tc.placeholder(w.dtype, w.shape)
    y = harness.build(layer, "forward", (x, fed, dy))
    np.testing.assert_array_equal(
        sessions[1].run(tc.relu(y + dy), {fed: w}), np.maximum(alone[0] + dy, 0)
    )


@pytest.mark.parametrize("padding", ["SAME", "VALID", "FULL"])
@pytest.mark.parametrize("kind", [np.nan, 1e30, "zero region", "faint region"])
def test_a_stem_keeps_its_windows_when_their_rows_pass_for_channels(padding, kind):
    stem = {"in_channels": 3, "taps": (7, 5), "strides": (2, 3), "extents": (33, 41)}
    layer = suitable("Winograd", padding=padding, **stem)
    operands, session = layer.normal_operands(), forced_session("Winograd")
    plant(operands.x, layer, kind, np.random.default_rng(0))
    assert "x1, 7x1)" in session.explain(harness.build(layer, "forward", operands))
    y = harness.compute(session, layer, "forward", operands)
    harness.assert_accurate(y, layer, "forward", operands, "auto")


@each_algorithm
def test_explain_names_the_algorithm(algorithm):
    layer = suitable(algorithm)
    for primitive in ["input_gradient"] if algorithm == FOLDING else PRIMITIVES:
        tensor = harness.build(layer, primitive, layer.normal_operands())
        assert algorithm in forced_session(algorithm).explain(tensor)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    "machine",
    [
        pytest.param(name, marks=() if name == "avx2" else pytest.mark.slow)
        for name in machines()
        if name not in ("host", "cramped")
    ],
)
def test_other_vector_widths(algorithm, machine):
    checker = Checker(forced_session(algorithm, machine), promise_of(algorithm))
    checker.check(suitable(algorithm, channels_first=algorithm != "depthwise"))
    if machine != "avx2":
        checker.check(suitable(algorithm, dtype="float16"), constant_filter=False)
        checker.check(suitable(algorithm, dtype="float64", strides=(2, 1)))


@pytest.mark.slow
@each_algorithm
def test_every_leftover(algorithm):
    checker = Checker(forced_session(algorithm), promise_of(algorithm))
    for extent in range(1, 21):
        checker.check(suitable(algorithm, extents=(21 - extent, extent)))
    for count in range(1, 41):
        channels = {"in_channels": 41 - count, "out_channels": count}
        checker.check(
            suitable(algorithm, **{"groups": count} if algorithm == "depthwise" else channels)
        )


@each_algorithm
def test_nothing_depends_on_what_memory_held_before(algorithm, monkeypatch):
    aligned = memory.aligned

    def poisoned(shape, dtype):
        array = aligned(shape, dtype)
        array.view(np.uint8).fill(255)  # NaN as any float, -1 as an offset
        return array

    monkeypatch.setattr(memory, "_ALIGNED_BYTES", 0)
    monkeypatch.setattr(memory, "aligned", poisoned)
    monkeypatch.setattr(memory, "_spare", collections.deque(maxlen=0))
    checker = Checker(forced_session(algorithm), promise_of(algorithm))
    checker.check(suitable(algorithm), constant_filter=False)


@pytest.mark.parametrize("algorithm", ["Winograd", "FFT"])
class TestGuard:
    def test_non_negative_operands_give_no_negative_result(self, algorithm):
        layer = suitable(algorithm, extents=(40, 40))
        x, w, dy = operands = layer.normal_operands()
        x[...] = x > 0
        w[...] = w > 1.8  # sparse, so that many sums are exactly 0 in windows that are not
        dy[...] = dy > 0
        y, dx, _ = Checker(forced_session(algorithm)).check(layer, operands)
        assert min(y.min(), dx.min()) == 0

    def test_nor_do_they_in_the_filter_gradient(self, algorithm):
        layer = suitable(algorithm, in_channels=31, out_channels=29)
        x, _, dy = operands = layer.normal_operands()
        for array in (x, dy):
            array[...] = array == array.max(axis=-1, keepdims=True)
        assert (
            harness.compute(forced_session(algorithm), layer, "filter_gradient", operands).min()
            == 0
        )

    def test_a_large_channel_hides_no_masked_value(self, algorithm):
        layer = suitable(algorithm, extents=(40, 40))
        x, _, dy = operands = layer.normal_operands()
        x[..., 0], dy[:, 9:12, 9:12] = 1e9, 0
        session = forced_session(algorithm)
        clean = harness.compute(session, layer, "filter_gradient", operands)[:, :, 1:]
        x[:, 10, 10, 1:] = -1e9
        masked = harness.compute(session, layer, "filter_gradient", operands)[:, :, 1:]
        np.testing.assert_allclose(masked, clean, atol=1e-5 * np.abs(clean).max())

    @pytest.mark.parametrize("value", [1e30, -9999.0])
    def test_a_masked_value_leaves_the_filter_gradient_alone(self, algorithm, value):
        layer = suitable(algorithm, extents=(40, 40))
        x, _, dy = operands = layer.normal_operands()
        dy[:, 9:22, 4:8] = 0
        session = forced_session(algorithm)
        clean = harness.compute(session, layer, "filter_gradient", operands)
        x[:, 10:21, 5:7] = value
        masked = harness.compute(session, layer, "filter_gradient", operands)
        np.testing.assert_allclose(masked, clean, atol=1e-5 * np.abs(clean).max())

    @pytest.mark.parametrize("value", [1e9, -9999.0])
    def test_a_mask_on_one_channel_keeps_a_value_from_that_channel(self, algorithm, value):
        layer = suitable(algorithm, extents=(40, 40))
        x, _, dy = operands = layer.normal_operands()
        dy[:, 8:13, 8:13, 0] = 0
        session = forced_session(algorithm)
        clean = harness.compute(session, layer, "filter_gradient", operands)[..., 0]
        x[:, 10, 10] = value
        masked = harness.compute(session, layer, "filter_gradient", operands)[..., 0]
        np.testing.assert_allclose(masked, clean, atol=1e-5 * np.abs(clean).max())

    def test_a_border_value_reaches_only_the_taps_that_see_it(self, algorithm):
        layer = suitable(algorithm, extents=(23, 23), padding="VALID")
        operands, session = layer.normal_operands(), forced_session(algorithm)
        clean = harness.compute(session, layer, "filter_gradient", operands)
        operands.x[:, -1, -1] = 1e12
        spoiled = harness.compute(session, layer, "filter_gradient", operands)
        spoiled[-1, -1] = clean[-1, -1]
        np.testing.assert_allclose(spoiled, clean, atol=1e-5 * np.abs(clean).max())

    @pytest.mark.parametrize(
        ("x_scale", "w_scale"),
        [(1e36, 1e-3), (1e-3, 1e36), (1e-36, 1e30), (1e15, 1e-32), (1e-12, 1e-25), (1e15, 1e-38)],
    )
    def test_the_ends_of_the_range(self, algorithm, x_scale, w_scale):
        layer = suitable(algorithm)
        x, w, _ = operands = layer.normal_operands()
        x *= x_scale
        w *= w_scale
        Checker(forced_session(algorithm)).check(layer, operands, ["forward"])

    def test_a_nan_weight_spoils_only_its_own_channel(self, algorithm):
        layer = suitable(algorithm, padding="VALID", out_channels=5)
        operands = layer.normal_operands()
        operands.w[1, 1, 0, 2] = np.nan
        y = harness.compute(forced_session(algorithm), layer, "forward", operands)
        assert (np.isnan(y) == (np.arange(5) == 2)).all()


@pytest.mark.parametrize("scale", [2.0**-50, 2.0**-90])
def test_a_dead_channel_leaves_the_others_on_the_fast_path(scale):
    """Weight decay leaves such channels in trained filters. Equal bits show an equal path."""
    layer, session = suitable("Winograd"), forced_session("Winograd")
    operands = layer.normal_operands()
    expected = harness.compute(session, layer, "forward", operands)
    direct = harness.compute(forced_session("direct"), layer, "forward", operands)
    assert not np.array_equal(expected, direct)
    operands.w[..., 3] *= scale
    expected[..., 3] *= scale
    np.testing.assert_array_equal(harness.compute(session, layer, "forward", operands), expected)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_bound_holds_when_every_channel_rounds_alike(rank):
    """The worst case known: random signs that are equal in all channels, under a single tap."""
    layer = Layer(({1: 4000, 2: 84, 3: 20}[rank],) * rank, (3,) * rank, 64, 32, padding="VALID")
    x, w, _ = operands = layer.normal_operands()
    for seed in range(2600, 2610):
        random, pixels = np.random.default_rng(seed), (*x.shape[:-1], 1)
        signs = random.choice([-1.0, 1], pixels)
        x[...] = signs * np.where(
            random.random(pixels) < 0.3, 1.55 * random.uniform(0.97, 1, pixels), 1
        )
        w[...] = 0
        w[(2,) * rank] = random.uniform(1, 2, 32)
        Checker(tc.Session()).check(layer, operands, ["forward"])


@given(
    extent=st.integers(33, 300),
    taps=st.sampled_from([1, 2, 3, 70]),
    stride=st.integers(1, 3),
    pads=st.tuples(*[st.sampled_from([0, 1, 2, 40, 90])] * 2),
)
@example(extent=33, taps=1, stride=1, pads=(0, 1))
@example(extent=67, taps=2, stride=2, pads=(0, 0))
@example(extent=33, taps=70, stride=1, pads=(90, 0))
def test_a_plan_shared_by_like_sizes_fits_each_ones_borders(extent, taps, stride, pads):
    padding = (pads[0], max(pads[1], taps - extent - pads[0]))
    layer = Layer((extent,), (taps,), 16, 16, batch=3, strides=(stride,), padding=(padding,))
    Checker(tc.Session()).check(layer)


@pytest.mark.parametrize("name", ["3x3", "5x5", "long-signal"])
def test_the_planner_leaves_the_plain_sum_only_when_allowed(name):
    layer = harness.LARGE_LAYERS[name]
    if name == "long-signal":
        layer = Layer((200_000,), (20_001,))
    tensor = harness.build(layer, "forward", layer.normal_operands())
    fast = "FFT" if name == "long-signal" else "Winograd"
    assert fast in tc.Session().explain(tensor)
    assert fast not in tc.Session(algorithm="direct").explain(tensor)


def test_wide_groups_on_short_rows_do_not_take_their_filter_gradient_along_rows():
    layer = Layer((92, 7), (3, 3), 12, 12, groups=16, batch=4)
    tensor = harness.build(layer, "filter_gradient", layer.normal_operands())
    assert "along rows" not in tc.Session().explain(tensor)


@pytest.mark.parametrize(
    "layer",
    [
        Layer((6000,), (5900,), padding="CAUSAL", dtype="float64"),
        Layer((64, 60), (127, 117), dtype="float64"),
    ],
)
def test_only_the_taps_that_meet_little_data_leave_the_fft(layer, monkeypatch):
    monkeypatch.setattr(kernels, "_FEW_PRODUCTS", 1000)
    parts, original = [], convolutions.filter_gradient
    monkeypatch.setattr(
        convolutions, "filter_gradient", lambda *given: parts.append(given[0]) or original(*given)
    )
    Checker(tc.Session()).check(layer, primitives=["filter_gradient"])
    products = sum(np.prod(c.positions) * c.taps for c, _, _ in parts)
    assert 0 < products < 0.1 * np.prod(layer.positions) * np.prod(layer.taps)


@pytest.mark.parametrize("algorithm", ALGORITHMS[:3])
def test_a_long_filter_gradient_goes_by_boxes_of_taps(algorithm, monkeypatch):
    monkeypatch.setattr(convolutions, "_MOST_TASK_CYCLES", 0)
    layer = suitable(algorithm, taps=(2, 3), strides=(2, 1), dilations=(1, 9), padding="FULL")
    Checker(forced_session(algorithm), "direct").check(layer, primitives=["filter_gradient"])


@pytest.mark.parametrize("width", [48, 56, 61])
@pytest.mark.parametrize("steps", [{}, {"strides": (1, 2)}, {"dilations": (1, 2)}])
def test_tall_depthwise_tiles_share_a_list(width, steps):
    extent = width * steps.get("strides", (1, 1))[1]
    layer = Layer((3, extent), (2, 9), groups=19, **steps)
    Checker(forced_session("depthwise", "avx512-shaped"), "direct").check(layer)


@pytest.mark.parametrize("extents", [(1,), (1, 9), (7, 30), (4, 5, 18), (9, 8, 9)])
@pytest.mark.parametrize("taps", [2, 7])
def test_depthwise_tiles_of_two_rows(extents, taps):
    layer = Layer(extents, (taps,) * len(extents), 2, 2, groups=9, padding="SAME")
    Checker(forced_session("depthwise", "avx512-shaped", 3), "direct").check(layer)


@pytest.mark.parametrize(("inputs", "groups"), [(301, 1), (301, 2), (512, 1)])
@pytest.mark.parametrize("padding", ["VALID", ((0, 0), (0, 2))])
def test_a_pointwise_filter_gradient_reads_x_in_place(inputs, groups, padding):
    layer = Layer((9, 67), (1, 1), inputs, 21, groups, 2, strides=(2, 3), padding=padding)
    checker = Checker(forced_session("direct", "cramped"), "direct")
    checker.check(layer, primitives=["filter_gradient"])


@pytest.mark.parametrize("negative", [5, 21, 40])
def test_each_register_of_a_winograd_panel_has_its_own_floor(negative):
    layer = Layer((13, 18), (3, 3), 40, 48)
    x, w, _ = arrays = layer.normal_operands()
    np.abs(x, out=x), np.abs(w, out=w)
    w[..., negative] *= -1
    Checker(forced_session("Winograd", "avx512-shaped")).check(layer, arrays, ["forward"])
