"""What each rewrite achieves. The random graphs check that results stay the same."""

import numpy as np
import pytest

import tfconv as tc
from tests.lowering.doubles import steps
from tfconv.lowering.fusion import MOST_OPERANDS, MOST_TERMS

FIRST = {"data_format": "NCHW"}
W, VECTOR = np.ones((3, 3, 4, 4), "float32"), np.ones(4, "float32")
x = tc.placeholder("float32", [2, 4, 6, 4])
FEEDS = {x: np.ones(x.shape, "float32")}


def block(image, w=W, **layout):
    y = tc.conv2D(image, w, padding="SAME", **layout)
    return tc.relu(tc.batch_norm(y, VECTOR, VECTOR, VECTOR, VECTOR, **layout) + image)


def test_a_residual_block_is_one_step():
    assert steps(block(x), FEEDS) == ["conv2D (forward) + multiply, add, add, relu"]


def test_a_lone_channels_first_convolution_is_not_transposed():
    assert len(steps(block(x, **FIRST), FEEDS)) == 1


def test_a_channels_first_network_changes_layout_at_its_ends_only():
    w = tc.variable(W)
    y = tc.max_pool(block(x, w, **FIRST), 2, **FIRST)
    y = y * tc.sigmoid(tc.reduce_mean(y, (2, 3), keepdims=True))
    y = tc.concat([y[:, :2], tc.gather(y, [3, 0], 1)], 1)
    y = tc.batch_norm(tc.pad(y, [(0, 0), (0, 0), (1, 1), (1, 1)]), training=True, **FIRST)
    y = block(y, w, **FIRST)
    assert steps(y, FEEDS).count("transpose") == 2
    assert steps(tc.gradients(tc.reduce_mean(y), [x, w]), FEEDS).count("transpose") == 2


def test_transposes_around_a_convolution_cancel():
    y = tc.conv2D(tc.transpose(x, (0, 3, 1, 2)), W, **FIRST)
    assert steps(tc.transpose(y, (0, 2, 3, 1)), FEEDS) == ["conv2D (forward)"]


def test_a_convolution_that_is_read_twice_gets_no_epilogue():
    y = tc.conv2D(x, W)
    assert steps([y, tc.relu(y)], FEEDS) == ["conv2D (forward)", "fused: relu"]


def test_a_scale_after_a_convolution_adds_no_overflow():
    y = tc.conv2D(x, W * 1e30) * (VECTOR * 1e30)
    assert np.isfinite(tc.Session("numpy").run(y, {x: FEEDS[x] * 1e-30})).all()


@pytest.mark.parametrize(("fill", "count"), [(0, 1), (1, 2)])
def test_only_zeros_become_padding(fill, count):
    padded = tc.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)], constant_values=fill)
    assert len(steps(tc.conv2D(padded, W), FEEDS)) == count


def test_identities_take_no_step():
    y = tc.transpose(tc.transpose(tc.stop_gradient(tc.cast(x, "float32"))))[:]
    assert steps(tc.broadcast_to(tc.reshape(y, [-1]), [1, 192]), FEEDS) == []


def test_matrix_products_are_convolutions_unless_batched():
    rows, matrix = tc.reshape(x, [-1, 4]), W[0, 0]
    assert steps(tc.relu(x @ matrix + VECTOR), FEEDS) == ["matmul (forward) + add, relu"]
    assert steps(tc.matmul(rows, matrix, transpose_b=True), FEEDS) == ["matmul (input gradient)"]
    assert steps(tc.matmul(rows, rows, transpose_a=True), FEEDS) == ["matmul (filter gradient)"]
    assert steps(tc.matmul(x, x, transpose_a=True), FEEDS) == ["matmul"]


def test_a_group_may_have_several_results():
    y = tc.exp(x)
    assert steps([y, -y], FEEDS) == ["fused: exp, negative"]


def test_a_small_subexpression_stays_out_of_the_large_loop():
    y = x * tc.exp(tc.reduce_sum(x, (0, 1, 2)))
    assert steps(y, FEEDS)[1:] == ["fused: exp", "fused: multiply"]


def test_groups_are_capped():
    long = wide = x
    for _ in range(MOST_TERMS + 1):
        long = tc.tanh(long)
    for n in range(MOST_OPERANDS - 1):
        wide = wide + n
    assert len(steps(long, FEEDS)) == len(steps(wide, FEEDS)) == 2


def test_weights_are_prepared_ahead_unless_they_are_convolved_or_blow_up():
    assert len(steps(tc.conv2D(x, tc.transpose(tc.exp(W), (1, 0, 2, 3))), FEEDS)) == 1
    assert len(steps(tc.conv2D(x, tc.conv2D(W, W, padding="SAME")), FEEDS)) == 2
    large = tc.broadcast_to(VECTOR, [10_000, 4, 6, 4])
    assert steps(tc.concat([x, large]), FEEDS) == ["broadcast_to", "concat"]


def test_a_variance_stores_nothing_of_the_inputs_size():
    _, variance = tc.moments(x, (0, 1, 2))
    assert [title.split(":")[0] for title in steps(variance, FEEDS)].count("sum of") == 1
    y = tc.batch_norm(x, training=True)
    assert tc.Session().memory(y, FEEDS).activations < 2 * FEEDS[x].nbytes


def test_each_filter_gradient_comes_before_the_next_input_gradient():
    big = tc.placeholder("float32", [2, 16, 16, 4])
    y, filters = big, [tc.variable(W) for _ in range(4)]
    for w in filters:
        y = tc.conv2D(y, w, padding="SAME")
    titles = steps(tc.gradients(y * y, filters), {big: np.ones(big.shape)})
    kinds = [title.split("(")[1][0] for title in titles if "gradient" in title]
    assert "".join(kinds) == "fififif"
