"""Local accuracy and equal bits, on layers large enough for the fast algorithms."""

import numpy as np
import pytest

import tfconv as tc
from tests import oracle
from tests.harness import LARGE_LAYERS, assert_same_bits, compute, compute_all, tolerance
from tests.oracle import FILTER_GRADIENT, FORWARD, INPUT_GRADIENT, PRIMITIVES, Layer, Operands

pytestmark = pytest.mark.large

LOCAL_PRIMITIVES = (FORWARD, INPUT_GRADIENT)


@pytest.fixture(params=LARGE_LAYERS)
def layer(request):
    return LARGE_LAYERS[request.param]


def plant_cells(data, value):
    """Set a corner and two inner cells, each in a single channel."""
    for fraction, channel in [(0, 0), (0.4, -1), (0.83, 0)]:
        data[(0, *(int(fraction * extent) for extent in data.shape[1:-1]), channel)] = value


def scale_region(data, factor):
    """Scale a box that is wider than any window and aligned with no tile."""
    box = (slice(extent // 7, extent * 5 // 7) for extent in data.shape[1:-1])
    data[(slice(None), *box)] *= factor


HAZARDS = {
    "nan": (plant_cells, np.nan),
    "infinity": (plant_cells, np.inf),
    "1e30": (plant_cells, 1e30),
    "-9999": (plant_cells, -9999),
    "zero-region": (scale_region, 0),
    "dim-region": (scale_region, 0.05),
    "faint-region": (scale_region, 1e-12),
}


def with_hazards(layer, *names):
    operands = layer.normal_operands()
    for name in names:
        plant, value = HAZARDS[name]
        plant(layer.channels_last(operands.x), value)
        plant(layer.channels_last(operands.dy), value)
    return operands


def test_normal_data_has_a_small_relative_error_and_adjoint_results(session, layer):
    x, w, dy = operands = layer.normal_operands()
    y, dx, dw = results = compute_all(session, layer, operands)
    limit = 5e-6 if layer.dtype == "float32" else 1e-12
    for primitive, result in zip(PRIMITIVES, results, strict=True):
        expected = oracle.exact(layer, primitive, operands)
        assert np.linalg.norm(result - expected) < limit * np.linalg.norm(expected), primitive

    totals = [np.vdot(a.astype("float64"), b) for a, b in [(y, dy), (x, dx), (w, dw)]]
    assert np.ptp(totals) < limit * np.linalg.norm(y) * np.linalg.norm(dy)


@pytest.mark.parametrize("hazard", HAZARDS)
def test_a_hazard_reaches_only_the_windows_that_hold_it(checker, layer, hazard):
    checker.check(layer, with_hazards(layer, hazard), LOCAL_PRIMITIVES)


@pytest.mark.parametrize("hazard", ["nan", "infinity"])
def test_a_non_finite_input_reaches_only_the_weights_that_meet_it(checker, layer, hazard):
    operands = layer.normal_operands()
    corner = (0,) * operands.x.ndim
    operands.x[corner] = HAZARDS[hazard][1]
    checker.check(layer, operands, [FILTER_GRADIENT])


@pytest.mark.parametrize("no_data", [1e30, -9999])
def test_masked_no_data_values_leave_the_filter_gradient_alone(session, layer, no_data):
    clean = layer.normal_operands()
    marks = np.zeros_like(clean.x)
    plant_cells(layer.channels_last(marks), 1)
    windows = oracle.exact(layer, FORWARD, clean._replace(x=marks, w=np.ones_like(clean.w)))
    clean.dy[windows > 0] = 0
    planted = clean._replace(x=np.where(marks, no_data, clean.x))

    expected = oracle.exact(layer, FILTER_GRADIENT, clean)
    error = compute(session, layer, FILTER_GRADIENT, planted) - expected
    assert np.linalg.norm(error) < tolerance(layer.dtype, "direct") * np.linalg.norm(expected)


def test_non_negative_operands_give_no_negative_result(checker, layer):
    random = np.random.default_rng(0)

    def sparse(shape):
        """Makes many sums zero or tiny, beside large ones."""
        return random.random(shape) ** 3 * (random.random(shape) < 0.03)

    for result in checker.check(layer, layer.operands(sparse), LOCAL_PRIMITIVES):
        assert result.min() >= 0


def test_values_near_the_largest_float_do_not_overflow(checker, layer):
    x, w, dy = layer.normal_operands()
    huge = np.finfo(layer.dtype).max / 8
    weights = w / np.abs(w).sum()  # No partial sum of the plain loop can then overflow.
    checker.check(layer, Operands(x * huge, weights, dy * huge), LOCAL_PRIMITIVES)


@pytest.mark.parametrize("channels_first", [False, True])
def test_half_precision_is_rounded_once(checker, channels_first):
    checker.check(Layer((30, 29), (3, 3), 64, 64, channels_first=channels_first, dtype="float16"))


@pytest.mark.parametrize("session_options", ["numpy", "direct"], indirect=True)
@pytest.mark.parametrize(("dtype", "bits"), [("float32", 24), ("float64", 53)])
def test_direct_sums_use_the_whole_mantissa(session, dtype, bits):
    layer = Layer((30, 29), (3, 3), 64, 64, dtype=dtype)
    weights = layer.whole_operands(limit=1).w
    operands = layer.whole_operands(limit=2**bits // (9 * 64))._replace(w=weights)
    for primitive in LOCAL_PRIMITIVES:
        result = compute(session, layer, primitive, operands)
        np.testing.assert_array_equal(result, oracle.exact(layer, primitive, operands))


@pytest.mark.parametrize("hazards", [(), ("faint-region", "nan")], ids=["normal", "guarded"])
def test_same_bits_on_every_run_and_thread_count(session_options, layer, hazards):
    operands = with_hazards(layer, *hazards)
    runs = []
    for threads in [1, 2, 2, 5]:
        with tc.Session(**session_options, threads=threads) as session:
            runs.append(compute_all(session, layer, operands))
    for results in runs[1:]:
        for result, first in zip(results, runs[0], strict=True):
            assert_same_bits(result, first)
