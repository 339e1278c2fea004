"""JAX, compiled. XLA computes channels last whatever it is given, so there is one variant."""

import functools

import jax
import numpy as np

from benchmarks.contenders.base import Builder, Kernel, Settings, arrange_shape, taps_first_kernel
from benchmarks.workloads import Pass, Problem


class Library:
    def __init__(self, settings: Settings) -> None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_cpu_enable_async_dispatch", False)

    def variants(self, problem: Problem) -> dict[str, Builder]:
        return {"jit": _build}


def _build(problem: Problem, second: np.ndarray) -> Kernel:
    layer = problem.layer
    spatial = "DHW"[-layer.rank :]
    layout = "".join(arrange_shape(("N", *spatial, "C"), layer.channels_first))
    forward = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=layer.strides,
        padding=layer.pads,
        rhs_dilation=layer.dilations,
        dimension_numbers=(layout, f"{spatial}IO", layout),
        feature_group_count=layer.groups,
    )

    def input_gradient(dy: jax.Array, w: jax.Array) -> jax.Array:
        shape = arrange_shape(layer.input_shape, layer.channels_first)
        like = jax.ShapeDtypeStruct(shape, layer.dtype)
        return jax.linear_transpose(lambda x: forward(x, w), like)(dy)[0]

    def filter_gradient(x: jax.Array, dy: jax.Array) -> jax.Array:
        like = jax.ShapeDtypeStruct(layer.filter_shape, layer.dtype)
        return jax.linear_transpose(lambda w: forward(x, w), like)(dy)[0]

    function = dict(zip(Pass, (forward, input_gradient, filter_gradient), strict=True))[
        problem.pass_
    ]
    if problem.constant_filter:
        compiled = jax.jit(lambda first: function(first, second))
    else:
        compiled = jax.jit(function)
    return taps_first_kernel(
        problem, lambda *operands: compiled(*operands).block_until_ready(), jax.device_put
    )
