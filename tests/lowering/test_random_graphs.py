"""Rewrites and the arena change no result, on random networks and their gradients."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfconv as tc
from tests.lowering.doubles import writing_session
from tfconv.lowering import rewrites


class Network:
    """Random layers, each on any earlier image, so that values have several readers."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.first = self.pick(True, True, False)
        self.layout = {"data_format": "NCHW" if self.first else "NHWC"}
        self.channel_axis, self.spatial_axes = (1, (2, 3)) if self.first else (3, (1, 2))
        self.feeds, self.sources = {}, []
        shape = [self.pick(1, 2), self.pick(3, 5), self.pick(1, 4)]
        shape.insert(self.channel_axis, self.pick(1, 3, 4))
        self.images = [self.fed(shape)]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def fed(self, shape):
        tensor = tc.placeholder("float64", shape)
        self.feeds[tensor] = self.rng.normal(size=shape)
        self.sources.append(tensor)
        return tensor

    def weights(self, *shape):
        if self.pick(True, False, False):
            return self.fed(shape)
        self.sources.append(self.pick(tc.constant, tc.variable)(self.rng.normal(size=shape)))
        return self.sources[-1]

    def channels(self, x):
        return x.shape[self.channel_axis]

    def partner(self, x):
        return self.pick(*(each for each in self.images if each.shape == x.shape))

    def conv(self, x):
        w = self.weights(self.pick(1, 3, 4), self.channels(x), self.pick(1, 3), 2)
        options = {"strides": self.pick(1, 1, 2), "boundary": self.pick(*["constant"] * 3, "wrap")}
        return tc.conv2D(x, tc.transpose(w, (2, 3, 1, 0)), padding="SAME", **options, **self.layout)

    def transposed_conv(self, x):
        w = self.weights(2, 2, 3, self.channels(x))
        return tc.conv_transpose(x, w, padding="SAME", **self.layout)

    def padded_conv(self, x):
        return self.conv(self.pad(x))

    def biased_conv(self, x):
        return self.bias(self.conv(x))

    def pad(self, x):
        pads = np.zeros((4, 2), int)
        for axis in self.pick(self.spatial_axes, self.spatial_axes, [self.channel_axis]):
            pads[axis] = self.pick((0, 0), (1, 2), (-1, 1), (0, 1))
        return tc.pad(x, pads, constant_values=self.pick(0, 0, 0, 1))

    def bias(self, x):
        return tc.bias_add(x, self.weights(self.channels(x)), **self.layout)

    def normalise(self, x):
        mean, variance, offset, scale = (self.weights(self.channels(x)) for _ in range(4))
        options = {"training": self.pick(True, False), "epsilon": 1, **self.layout}
        return tc.batch_norm(x, mean, variance * variance, offset, scale, **options)

    def activate(self, x):
        return self.pick(tc.tanh, tc.sigmoid, tc.gelu, tc.silu, tc.stop_gradient)(x)

    def combine(self, x):
        other = self.pick(self.partner(x), self.partner(x), self.weights(x.shape[-1]))
        return self.pick(x + other, other * x, tc.where(other > 0.25, x, 2.0))

    def pool(self, x):
        return self.pick(tc.max_pool, tc.avg_pool)(self.jitter(x), 2, 1, "SAME", **self.layout)

    def jitter(self, x):
        """Breaks the ties that rounding could decide either way."""
        return x + self.rng.normal(size=x.shape)

    def gate(self, x):
        axes = self.pick(self.spatial_axes, self.channel_axis)
        return x * tc.sigmoid(tc.reduce_mean(x, axes, keepdims=True))

    def join(self, x):
        return tc.concat([x, self.partner(x)], self.pick(0, 1, 2, 3))

    def select(self, x):
        return self.pick(x[:, ::-1], x[..., ::2], x[:], tc.gather(x, [0, -1], self.pick(1, 3)))

    def rearrange(self, x):
        flat = tc.reshape(x, [-1])
        return self.pick(tc.transpose(x, self.rng.permutation(4)), tc.reshape(flat, x.shape))

    def dense(self, x):
        swap_a, swap_b = self.pick(True, False), self.pick(True, False)
        depth = x.shape[-2 if swap_a else -1]
        w = self.weights(*((3, depth) if swap_b else (depth, 3)))
        return tc.matmul(x, w, swap_a, swap_b) + self.weights(3)

    def fetches(self, depth):
        layers = (self.conv, self.transposed_conv, self.padded_conv, self.biased_conv, self.pad)
        layers += (self.bias, self.normalise, self.activate, self.combine, self.pool, self.gate)
        layers += (self.join, self.select, self.rearrange, self.dense)
        for _ in range(depth):
            self.images.append(self.pick(*layers)(self.pick(*self.images[-1:] * 8, *self.images)))
        last, other = self.images[-1], self.pick(*self.images)
        pooled = tc.reduce_sum(last, self.spatial_axes)
        scores = tc.tanh(pooled @ self.weights(self.channels(last), 2) / 8)
        fetches = [scores, self.pick(last, other)]
        if self.pick(True, False):
            fetches += tc.gradients(tc.reduce_mean(scores) + tc.reduce_mean(other), self.sources)
        return fetches


def check(session, enabled, seed, depth):
    network = Network(seed)
    fetches = network.fetches(depth)
    with rewrites.only():
        expected = tc.Session("numpy").run(fetches, network.feeds)
    with rewrites.only(*enabled):
        results = session.run(fetches, network.feeds)
        session.run(fetches, {tensor: -array for tensor, array in network.feeds.items()})
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-8, atol=1e-8, strict=True)


SEEDS, DEPTHS = st.integers(0, 2**32), st.integers(1, 10)


@settings(max_examples=15 * settings().max_examples)
@given(SEEDS, DEPTHS)
def test_all_rewrites_together(seed, depth):
    check(writing_session(), rewrites.OPTIONAL, seed, depth)


@pytest.mark.parametrize("rewrite", rewrites.OPTIONAL, ids=lambda each: each.__name__)
@settings(max_examples=2 * settings().max_examples)
@given(SEEDS, DEPTHS)
def test_each_rewrite_alone(rewrite, seed, depth):
    # Epilogues are made from what the elementwise rewrite leaves.
    needed = [rewrites.fusion.fuse_elementwise] * (rewrite is rewrites.fusion.fuse_epilogues)
    check(writing_session(), [*needed, rewrite], seed, depth)


@given(SEEDS, DEPTHS)
def test_the_cpu_engine(seed, depth):
    check(tc.Session("cpu"), rewrites.OPTIONAL, seed, depth)
