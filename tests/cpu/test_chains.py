"""Convolutions that run as one step, a band of rows at a time."""

import attrs
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import tfconv as tc
from tests.cpu.forcing import machines, session_on
from tfconv.engines.cpu import CpuEngine

IN_BANDS = "in bands"


def banding_session(threads=2, l2_bytes=16 << 10, cores=4):
    machine = attrs.evolve(machines()["host"], l2_bytes=l2_bytes, cores=cores)
    engine = CpuEngine(threads, machine=machine)
    engine.cache_bytes = 0
    return session_on(engine)


def inverted_residual(x, random, taps=3, activation=tc.relu6, width=24, **options):
    def weights(*shape):
        return (random.standard_normal(shape) / 3).astype(x.dtype)

    channels, ones = x.shape[-1], [1] * (x.ndim - 2)
    y = activation(tc.conv(x, weights(*ones, channels, width)) + weights(width))
    y = tc.conv(y, weights(*[taps] * len(ones), 1, width), **{"padding": "SAME"} | options)
    y = tc.conv(activation(y + weights(width)), weights(*ones, width, channels))
    return y + x if y.shape == x.shape else y


@settings(max_examples=max(settings().max_examples // 3, 8))
@given(
    shape=st.sampled_from([(3, 90), (1, 37, 9), (2, 21, 30), (1, 17, 4, 5)]),
    taps=st.integers(1, 5),
    steps=st.sampled_from([{}, {"strides": 2}, {"strides": 3}, {"dilations": 3}]),
    padding=st.sampled_from(["SAME", "CAUSAL", "FULL"]),
    activation=st.sampled_from([tc.relu6, tc.silu]),
    dtype=st.sampled_from(["float32", "float64", "float16"]),
    l2_bytes=st.sampled_from([4 << 10, 64 << 10]),
)
def test_bands_agree_with_the_reference(shape, taps, steps, padding, activation, dtype, l2_bytes):
    random = np.random.default_rng(taps)
    x = tc.placeholder(dtype, [*shape, 5])
    y = inverted_residual(x, random, taps, activation, padding=padding, **steps)
    feeds = {x: random.standard_normal(x.shape).astype(dtype)}
    feeds[x].flat[random.integers(feeds[x].size)] = np.nan
    alone, shared = (banding_session(threads, l2_bytes) for threads in (1, 3))
    assert IN_BANDS in shared.explain(y, feeds)
    result, tolerance = shared.run(y, feeds), 100 * np.finfo(dtype).eps
    np.testing.assert_allclose(result, tc.Session("numpy").run(y, feeds), tolerance, tolerance)
    np.testing.assert_array_equal(alone.run(y, feeds), result)


def test_a_stem_and_fed_filters_join_too():
    random = np.random.default_rng(0)
    shapes = (2, 41, 12, 3), (3, 3, 3, 16), (3, 3, 1, 16)
    x, stem, depthwise = tensors = [tc.placeholder("float32", shape) for shape in shapes]
    y = tc.conv2D(tc.conv2D(x, stem, strides=2, padding="SAME"), depthwise)
    feeds = {tensor: random.integers(-9, 9, tensor.shape) for tensor in tensors}
    assert IN_BANDS in banding_session().explain(y, feeds)
    expected = tc.Session("numpy").run(y, feeds)
    np.testing.assert_array_equal(banding_session().run(y, feeds), expected)


def test_only_what_overflows_the_caches_and_has_one_reader_is_joined():
    def explained(extent, with_gradient=False):
        x = tc.placeholder("float32", [1, extent, extent, 8])
        y = inverted_residual(x, np.random.default_rng(0), width=96)
        machine = attrs.evolve(machines()["host"], l2_bytes=512 << 10, cores=2)
        fetches = tc.gradients(y, x) if with_gradient else y
        return session_on(CpuEngine(machine=machine)).explain(fetches, {x: np.ones(x.shape)})

    assert IN_BANDS in explained(112)
    assert IN_BANDS not in explained(28) + explained(112, with_gradient=True)
