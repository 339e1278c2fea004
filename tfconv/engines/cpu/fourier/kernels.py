"""Kernels that use the FFT, and fall back on a direct kernel for what its guard refuses."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from tfconv.engines.cpu.correlation import Phase
from tfconv.engines.cpu.fourier import forward, gradient
from tfconv.engines.cpu.fourier.blocks import Blocks
from tfconv.engines.cpu.memory import Allocator
from tfconv.engines.cpu.packing import Filter
from tfconv.engines.protocol import Kernel


def _name(blocks: Blocks) -> str:
    return f"FFT in blocks of {'x'.join(map(str, blocks.lengths))}"


@attrs.frozen
class _TransformFilter:
    parts: Sequence[tuple[Phase, Blocks]] = attrs.field(
        eq=lambda parts: tuple(
            (Filter.of(p.correlation), p.w_offset, *b.reaches, *b.lengths) for p, b in parts
        )
    )

    def __call__(self, weights: np.ndarray, /) -> tuple[np.ndarray, list[forward.Filter]]:
        flat = weights.reshape(-1)
        return flat, [
            forward.transform_filter(b, flat[phase.w_offset :]) for phase, b in self.parts
        ]


def correlation_kernel(
    parts: Sequence[tuple[Phase, Blocks]], threads: int, result: Allocator, gain: float,
    direct: Callable[[Phase, Allocator], Kernel],
) -> Kernel:  # fmt: skip
    """`gain` is how many times longer the direct algorithm is expected to take."""

    def run(x: np.ndarray, prepared: tuple[np.ndarray, list[forward.Filter]]) -> tuple[np.ndarray]:
        (weights, filters), y = prepared, result()
        for (phase, blocks), w in zip(parts, filters, strict=True):
            flat_y = y.reshape(-1)[phase.y_offset :]
            for refused in forward.correlate(blocks, x.reshape(-1), w, flat_y, threads, gain):
                part = Phase(refused.correlation, phase.y_offset + refused.y_offset, phase.w_offset)
                direct(part, lambda: y).run(x, weights)
        return (y,)

    return Kernel(run, _name(parts[0][1]), {1: _TransformFilter(parts)})


def gradient_kernel(
    blocks: Blocks, threads: int, result: Allocator, direct: Callable[[], Kernel]
) -> Kernel:
    def run(x: np.ndarray, dy: np.ndarray) -> tuple[np.ndarray, ...]:
        dw = result()
        if gradient.filter_gradient(blocks, x.reshape(-1), dy.reshape(-1), dw.reshape(-1), threads):
            return (dw,)
        return direct().run(x, dy)

    return Kernel(run, _name(blocks))
