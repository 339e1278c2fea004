import collections
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfconv as tc
from tests.cpu.forcing import forced_session, machines
from tests.cpu.test_bounds import fenced
from tests.processes import call_in_fresh_process, linux_only
from tfconv.engines.cpu import memory, work
from tfconv.engines.cpu.recurrent import plan


def operands(steps=5, batch=3, hidden=4, directions=2, peepholes=4, dtype="float64", seed=0):
    """Time first."""
    random, gates = np.random.default_rng(seed), (directions, 4, hidden)
    shapes = [
        (steps, batch, 3),
        (3, *gates),
        (hidden, *gates),
        gates,
        (directions, peepholes, hidden),
    ]
    shapes += [(directions, batch, hidden)] * 2
    arrays = [random.standard_normal(shape).astype(dtype) for shape in shapes]
    arrays[2] /= hidden**0.5
    return arrays


def build(x, w, u, b, p, h, c, batch_first=False, direction="bidirectional", **options):
    x = tc.transpose(x, (1, 0, 2)) if batch_first else x
    return tc.lstm(
        x, w, u, b, peepholes=p, initial_state=(h, c), batch_first=batch_first,
        direction=direction, **options,
    )  # fmt: skip


def with_gradients(session, arrays, **options):
    inputs = [
        tc.placeholder(a.dtype, [None if n != 4 else a.shape[i] for i in range(a.ndim)])
        for n, a in enumerate(arrays)
    ]
    results = build(*inputs, **options)
    gradients = tc.gradients([tc.tanh(each + 0.5) for each in results], inputs)
    return session.run([*results, *gradients], dict(zip(inputs, arrays, strict=True)))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(("direction", "peepholes"), [("bidirectional", 4), ("reverse", 3)])
def test_gradients_match_finite_differences(session, direction, peepholes, batch_first):
    arrays = operands(directions=1 + (direction != "reverse"), peepholes=peepholes)
    options = {"direction": direction, "batch_first": batch_first, "lengths": [5, 2, 0]}
    gradients, random = with_gradients(session, arrays, **options)[3:], np.random.default_rng(1)
    for number, gradient in enumerate(gradients):
        step, totals = 1e-6 * random.standard_normal(gradient.shape), []
        for sign in (1, -1):
            moved = [a + sign * step if n == number else a for n, a in enumerate(arrays)]
            totals.append(
                sum(np.tanh(r + 0.5).sum() for r in session.run(build(*moved, **options)))
            )
        assert np.vdot(gradient, step) == pytest.approx((totals[0] - totals[1]) / 2, rel=1e-6)


def test_one_step_by_hand(session):
    x, w, u, b, p, h, c = arrays = operands(steps=1, directions=1)
    z = np.tensordot(x[0], w[:, 0], 1) + np.tensordot(h[0], u[:, 0], 1) + b[0]
    i, f = (1 / (1 + np.exp(-z[:, n] - p[0, n] * c[0])) for n in (0, 1))
    after = f * c[0] + i * np.tanh(z[:, 2] + p[0, 2] * c[0])
    expected = np.tanh(after) / (1 + np.exp(-z[:, 3] - p[0, 3] * after))
    results = session.run(build(*arrays, direction="forward"))
    np.testing.assert_allclose(results, [[expected], [expected], [after]], atol=1e-14)


def splitting(sample_parts, unit_parts):
    """Forces a split as far as the sizes allow, with rounds of a few steps."""

    def split(team, directions, batch, hidden, dtype):
        samples = min(sample_parts, batch)
        width = plan.product_for_rows(team.machine, dtype, hidden, -(-batch // samples)).width
        return plan._Split(4e7, samples, max(min(unit_parts, hidden // (2 * width)), 1))

    return mock.patch.object(plan, "_split", split)


@settings(max_examples=2 * settings().max_examples)
@given(
    sizes=st.tuples(
        st.integers(1, 9), st.integers(1, 14), st.sampled_from([1, 3, 8, 21, 64, 99, 150, 300])
    ),
    direction=st.sampled_from(["forward", "reverse", "bidirectional"]),
    batch_first=st.booleans(),
    peepholes=st.sampled_from([0, 3, 4]),
    dtype=st.sampled_from(["float32", "float64"]),
    machine=st.sampled_from(sorted(machines())),
    parts=st.tuples(st.integers(1, 4), st.integers(1, 3)),
)
def test_any_split_gives_the_reference_and_the_same_bits(
    sizes, direction, batch_first, peepholes, dtype, machine, parts
):
    arrays = operands(*sizes, 1 + (direction == "bidirectional"), peepholes, dtype)
    lengths = np.random.default_rng(sizes).integers(0, sizes[0] + 1, sizes[1])
    options = {"direction": direction, "batch_first": batch_first, "lengths": lengths}
    alone = with_gradients(forced_session("direct", machine, 1), arrays, **options)
    with splitting(*parts):
        shared = with_gradients(forced_session("direct", machine, 3), arrays, **options)
    expected = with_gradients(tc.Session("numpy"), arrays, **options)
    for first, second, exact in zip(alone, shared, expected, strict=True):
        np.testing.assert_array_equal(first, second)
        tolerance = 200 * np.finfo(dtype).eps * np.abs(exact).max(initial=1)
        np.testing.assert_allclose(first, exact, 0, tolerance)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_past_its_end_a_sequence_gives_zeros_whatever_it_holds(session, direction):
    x, *others, h, c = operands(directions=1)
    lengths = (3, 1, 0)
    for sample, length in enumerate(lengths):
        x[length:, sample] = np.nan
    found = with_gradients(session, [x, *others, h, c], direction=direction, lengths=lengths)
    assert all(np.isfinite(each).all() for each in found)
    for sample, length in enumerate(lengths):
        own = [a[:, sample : sample + 1] for a in (x[:length], h, c)]
        alone = session.run(build(own[0], *others, *own[1:], direction=direction))
        assert not found[0][length:, sample].any()
        for result, expected in zip((found[0][:length], *found[1:3]), alone, strict=True):
            np.testing.assert_allclose(result[:, sample], expected[:, 0], atol=1e-14)
    np.testing.assert_array_equal([found[1][:, 2], found[2][:, 2]], [h[:, 2], c[:, 2]])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("size", [50, 1e4])
def test_huge_sums_saturate(session, dtype, size):
    x, w, u, b, p, h, c = operands(1, 1, 2, 1, 0, dtype)
    b[...] = [size, -size]
    y, _, last_c, *gradients = with_gradients(
        session, [x, 0 * w, 0 * u, b, p, h, c], direction="forward"
    )
    assert y.dtype == dtype
    np.testing.assert_allclose(last_c, [[[c[0, 0, 0] + 1, 0]]], 1e-3, 1e-20)
    np.testing.assert_allclose(y, np.tanh(last_c), 1e-3, 1e-20)
    assert all(np.isfinite(each).all() for each in gradients)


def test_a_nan_stays_in_its_sample_and_after_its_step(session):
    x, *others = operands(directions=1, hidden=20, dtype="float32")
    x[2, 1, 0] = np.nan
    y = session.run(build(x, *others, direction="forward").output)
    assert np.isnan(y[2:, 1]).all()
    assert np.isnan(y).sum() == y[2:, 1].size


def test_inference_saves_nothing_and_gradients_share_one_backprop():
    tensors = list(map(tc.constant, operands()))
    y = build(*tensors).output
    (loop,) = [line for line in tc.Session().explain(y).splitlines() if "lstm" in line]
    assert loop.count("[5, 3, 2, 4]") == 1
    assert "generated" in loop
    assert tc.Session().explain(tc.gradients(y, tensors)).count("lstm_backprop") == 1


def check_between_fences():
    checked = 0
    for at_end in (False, True):
        work.STACK_SCRATCH_BYTES = -1
        memory._ALIGNED_BYTES, memory._spare = 0, collections.deque(maxlen=0)
        memory.aligned = lambda shape, dtype, end=at_end: fenced(shape, dtype, end)
        for hidden in (3, 37, 131):
            arrays = operands(4, 3, hidden, dtype="float32")
            placed = [fenced(a.shape, a.dtype, at_end) for a in arrays]
            for target, values in zip(placed, arrays, strict=True):
                target[...] = values
            with (
                splitting(2, 2),
                mock.patch("tfconv.lowering.lifetimes.Lifetimes.is_temporary", return_value=False),
            ):
                checked += len(with_gradients(tc.Session(), placed, lengths=[4, 0, 2]))
    return checked


@linux_only
def test_no_access_outside_the_buffers():
    assert call_in_fresh_process(check_between_fences) == 60


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [5, 6, 1]}, "lengths hold 6"),
        ({"lengths": [5, -1, 1]}, "lengths hold -1"),
        ({"lengths": [5, 1]}, "lengths has shape"),
        ({"lengths": [5.0, 1, 1]}, "whole numbers"),
        ({"direction": "forward"}, "1 directions"),
        ({"direction": "both"}, "direction"),
    ],
)
def test_bad_input_is_named(session, options, message):
    with pytest.raises(tc.Error, match=message):
        with_gradients(session, operands(), **options)


def test_a_second_gradient_is_refused():
    x, *others = map(tc.constant, operands())
    first = tc.gradients(build(x, *others).output, others[1])
    with pytest.raises(tc.ArgumentError, match="no gradient"):
        tc.gradients(first, x)


@pytest.mark.parametrize("hidden", [300, 417, 650])
def test_the_planned_lstm_split_keeps_the_bits(hidden):
    arrays = operands(3, 1, hidden, directions=1, dtype="float32")
    alone, shared = (
        with_gradients(forced_session("direct", "avx512-shaped", n), arrays, direction="forward")
        for n in (1, 5)
    )
    for first, second in zip(alone, shared, strict=True):
        np.testing.assert_array_equal(first, second)
