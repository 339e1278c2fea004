"""Graphs to export, each as its fetches and its feeds."""

import functools
import itertools

import numpy as np

import tfconv as tc


class Graph:
    """Builds placeholders with random feeds. `unknown` hides their batch and spatial extents."""

    def __init__(self, unknown, dtype="float64"):
        self.unknown, self.dtype, self.feeds = unknown, dtype, {}
        self._random = np.random.default_rng(0)

    def random(self, *shape):
        return self._random.standard_normal(shape).astype(self.dtype)

    def fed(self, array, keep=-1):
        keep %= max(array.ndim, 1)
        shape = [None if self.unknown and i != keep else n for i, n in enumerate(array.shape)]
        tensor = tc.placeholder(array.dtype, shape)
        self.feeds[tensor] = array
        return tensor

    def input(self, *shape, keep=-1):
        return self.fed(self.random(*shape), keep)

    def weights(self, *shape):
        return tc.constant(self.random(*shape))


def with_gradients(y, *xs):
    return [y, *tc.gradients(y * y, list(xs))]


def convolution(graph, rank, channels=4, depth=4, first=False, depthwise=False, **options):
    extents, taps = (9, 8, 7)[:rank], (3, 2, 2)[:rank]
    x = graph.input(2, channels, *extents, keep=1) if first else graph.input(2, *extents, channels)
    w = graph.weights(*taps, channels, 2) if depthwise else graph.weights(*taps, depth, 8)
    builder = tc.depthwiseConv2dNative if depthwise else tc.conv
    layout = tc.DataFormat.CHANNEL_FIRST if first else tc.DataFormat.CHANNEL_LAST
    return with_gradients(builder(x, w, data_format=layout, **options), x, w)


def pool(graph, builder, rank, first=False, **options):
    extents = (9, 8, 7)[:rank]
    # Whole numbers make ties.
    values = graph.random(*((2, 3, *extents) if first else (2, *extents, 3))).round()
    x = graph.fed(values, keep=1 if first else -1)
    layout = tc.DataFormat.CHANNEL_FIRST if first else tc.DataFormat.CHANNEL_LAST
    y, dx = with_gradients(builder(x, (3, 2, 2)[:rank], data_format=layout, **options), x)
    return [y, *with_gradients(dx, x)]


def small_cnn(graph):
    x = graph.input(2, 12, 10, 3)
    first, second, dense = graph.weights(3, 3, 3, 4), graph.weights(3, 3, 4, 2), graph.weights(8, 5)
    bias = graph.weights(4)
    y = tc.relu(tc.bias_add(tc.conv2D(x, first, padding="SAME"), bias))
    y = tc.batch_norm(tc.max_pool(y, 2), training=True)
    y = tc.gelu(tc.depthwiseConv2dNative(y, second, padding="SAME", strides=2))
    logits = tc.reduce_mean(y, (1, 2)) @ dense
    loss = -tc.reduce_mean(tc.log_softmax(logits)[:, 1])
    return [logits, *tc.gradients(loss, [x, first, second, dense, bias])]


def second_order(graph):
    x, w = graph.input(1, 6, 5, 2), graph.weights(2, 3, 2, 2)
    _, dx, dw = with_gradients(tc.conv2D(x, w, padding="SAME", strides=2), x, w)
    return tc.gradients([dx * dx, dw * dw], [x, w])


def transposed(graph):
    x, w = graph.input(2, 4, 3, 2), graph.weights(3, 2, 5, 2)
    return [
        *with_gradients(tc.conv_transpose(x, w, strides=2), x, w),
        tc.conv_transpose(x, w, strides=2, padding="SAME"),
        tc.conv2DBackpropInput([7, 6], w, x, strides=2, padding="SAME"),
    ]


def version_one_ops(graph):
    x, w, dy = graph.input(1, 4, 4, 4, 2), graph.weights(2, 2, 2, 2, 3), graph.input(1, 3, 3, 3, 3)
    return [tc.conv3DBackpropInput(x, w, dy), tc.conv3DBackpropFilter(x, w, dy)]


def skipping_cells(graph):
    """SAME needs less than no padding here."""
    x, w = graph.input(1, 5, 8, 4, 2), graph.weights(1, 2, 2, 2, 3)
    options = {"strides": (5, 4, 1), "padding": "SAME"}
    pools = (pool(x, (1, 2, 2), **options) for pool in (tc.max_pool, tc.avg_pool))
    return [*with_gradients(tc.conv3D(x, w, **options), x, w), *pools]


def empty_result(graph):
    x, w = tc.constant(graph.random(1, 2, 5, 2)), graph.weights(3, 3, 2, 4)
    return with_gradients(tc.conv2D(x, w), x, w)


def arithmetic(graph):
    x, y = graph.input(3, 4), graph.input(1, 4)
    unary = [tc.abs, tc.sign, tc.floor, tc.ceil, tc.round, tc.exp, tc.erf, tc.erfc, tc.tanh]
    unary += [tc.sigmoid, tc.relu6, tc.leaky_relu, tc.hard_swish, tc.softmax, tc.stop_gradient]
    binary = [tc.subtract, tc.divide, tc.floor_divide, tc.mod, tc.maximum, tc.minimum]
    results = [f(x) for f in unary] + [f(x, y) for f in binary] + [abs(x) ** y]
    results += [f(abs(x)) for f in (tc.sqrt, tc.log, tc.log1p)]
    masks = [(x < y) & ~(x >= 1) | tc.equal(x, y), tc.logical_or(x, y), tc.not_equal(x, y)]
    return [*results, *masks, tc.reduce_max(masks[0], 0), *tc.gradients(results, [x, y])]


def integers(graph):
    x = graph.fed(np.arange(-6, 6, dtype=np.int8).reshape(3, 4))
    return [x * 50, x // 4, x % 5, ~x & 7 | 16, tc.floor(x), x / 4, tc.reduce_sum(x), tc.relu(x)]


def rearranging(graph):
    x = graph.input(3, 6, 4)
    indices = graph.fed(np.array([[0, -1], [2, 2]], np.int32))
    results = [
        x[1:, ::-2, None, -1],
        x[..., 1:3],
        tc.gather(x, indices, 1),
        tc.concat([x, tc.transpose(x, [0, 1, 2])], 1),
        tc.stack([x]),
        tc.reshape(x, [-1, 8]),
        tc.broadcast_to(x[:, :1], [2, 3, 5, 4]),
        tc.pad(x, [(1, 0), (2, -3), (0, 1)], constant_values=1.5),
        *(tc.pad(x, [(0, 0), (7, 2), (1, 1)], mode) for mode in ("reflect", "symmetric", "wrap")),
        tc.matmul(x, x, transpose_a=True),
        tc.reduce_min(x, 1, keepdims=True),
        tc.cast(tc.cast(x, "float32"), x.dtype),
    ]
    return [*results, tc.shape(x), *tc.gradients([y * y for y in results], [x])]


def resizing(graph):
    x = graph.input(1, 4, 5, 2)
    modes = ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel")
    results = [tc.resize(x, (7, 1), coordinates=mode) for mode in modes]
    results += [tc.resize(x, scale=1.5, method="nearest"), tc.resize(x, scale=2)]
    return [*results, *tc.gradients([y * y for y in results], [x])]


def _window_cases():
    families = {
        "1d": {"rank": 1},
        "2d": {"rank": 2},
        "3d": {"rank": 3},
        "depthwise": {"rank": 2, "depthwise": True},
    }
    for family, base in families.items():
        rank = base["rank"]
        strides, dilations, pads = (
            (2, 3, 1)[:rank],
            (3, 2, 2)[:rank],
            [(1, 4), (2, 0), (0, 1)][:rank],
        )
        variants = {
            "valid": {},
            "same": {"padding": "SAME", "strides": 2},
            "unequal": {"padding": "SAME", "strides": strides, "first": True},
            "dilated": {"padding": "SAME", "dilations": dilations},
            "causal": {"padding": "CAUSAL", "strides": strides, "dilations": dilations},
            "full": {"padding": "FULL", "first": True},
            "explicit": {"padding": pads, "strides": 2},
        }
        for name, options in variants.items():
            yield f"{family}-{name}", functools.partial(convolution, **base, **options)
        edge = functools.partial(convolution, **base, padding="SAME", strides=2, boundary="edge")
        yield f"{family}-boundary", edge
        if family == "depthwise":
            continue
        for depth in (1, 2):
            grouped = functools.partial(convolution, **base, depth=depth, **variants["causal"])
            yield f"{family}-depth-{depth}", grouped
        for builder, name in itertools.product((tc.max_pool, tc.avg_pool), variants):
            if builder is tc.max_pool or name in ("valid", "unequal"):
                case = functools.partial(pool, builder=builder, rank=rank, **variants[name])
                yield f"{family}-{builder.__name__}-{name}", case


_OTHERS = [small_cnn, second_order, transposed, version_one_ops, skipping_cells, empty_result]
_OTHERS += [arithmetic, integers, rearranging, resizing]
CASES = dict(_window_cases()) | {case.__name__: case for case in _OTHERS}


def build(name, unknown, dtype="float64"):
    graph = Graph(unknown, dtype)
    return CASES[name](graph), graph.feeds


def assert_all_close(results, expected, tolerance):
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), f"fetch {index}"
        scale = np.abs(wanted.astype(float)).max(initial=1, where=np.isfinite(wanted))
        np.testing.assert_allclose(result, wanted, 0, tolerance * scale, err_msg=f"fetch {index}")
