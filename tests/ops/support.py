"""Running a function of tensors with known and with unknown extents, and finite differences."""

import numpy as np

import tfconv as tc

STEP = 1e-6


def normal(*shape, seed=0, dtype="float64"):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def placeholders(arrays, known):
    return [tc.placeholder(a.dtype, a.shape if known else [None] * a.ndim) for a in arrays]


def check_values(session, function, arrays, expected, tolerance=1e-12):
    expected = np.asarray(expected)
    for known in (True, False):
        inputs = placeholders(arrays, known)
        y = function(*inputs)
        result = session.run(y, dict(zip(inputs, arrays, strict=True)))
        assert result.flags.c_contiguous
        assert y.dtype == result.dtype == expected.dtype
        assert result.shape == expected.shape
        if known:
            assert y.shape == expected.shape
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)


def check_gradients(session, function, arrays, known, order=2):
    """Compares each order of gradient with central differences of the one before it."""
    inputs = placeholders(arrays, known)
    outputs = [function(*inputs)]
    for level in range(order):
        values = session.compile(outputs, inputs)
        weights = [normal(*y.shape, seed=10 + level) for y in values(*arrays)]
        # Weighting by a function of y makes the next order pass through this order's rules.
        loss = sum(tc.reduce_sum(w * y + y * y / 8) for w, y in zip(weights, outputs, strict=True))
        outputs = tc.gradients(loss, inputs)
        measure, slopes = session.compile(loss, inputs), session.compile(outputs, inputs)(*arrays)
        for index, (array, slope) in enumerate(zip(arrays, slopes, strict=True)):
            assert slope.shape == array.shape
            if known:
                assert outputs[index].shape == array.shape
            direction = normal(*array.shape, seed=20 + level)
            ahead, behind = (
                measure(*arrays[:index], array + step * direction, *arrays[index + 1 :])
                for step in (STEP, -STEP)
            )
            np.testing.assert_allclose(
                np.vdot(slope, direction),
                (ahead - behind) / (2 * STEP),
                rtol=1e-6,
                atol=1e-8 * (1 + abs(ahead)),
                err_msg=f"order {level + 1}, operand {index}",
            )
