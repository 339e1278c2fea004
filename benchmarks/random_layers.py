"""Seeded layers of the table's kinds, at sizes that nobody has tuned for."""

import itertools
import math
import random
from collections.abc import Callable
from typing import Any

import attrs

from benchmarks.workloads import Layer

FLOPS_RANGE = (0.05e9, 4e9)
LARGEST_ARRAY_CELLS = 8_000_000
EXTENT_RANGES = {1: (500, 20_000), 2: (7, 120), 3: (7, 48)}
CHANNELS_FIRST_SHARE = 0.25


def random_layers(count: int, seed: int) -> list[Layer]:
    """Takes the kinds in turn, so that a sample's mix of them hardly depends on the seed."""
    rng = random.Random(seed)
    kinds = itertools.cycle(rng.sample(list(_KINDS), len(_KINDS)))
    return [_draw(rng, next(kinds), index) for index in range(count)]


def _draw(rng: random.Random, kind: str, index: int) -> Layer:
    channels_first = rng.random() < CHANNELS_FIRST_SHARE
    while True:
        layer = _KINDS[kind](rng)
        cells = max(math.prod(layer.input_shape), math.prod(layer.output_shape))
        if FLOPS_RANGE[0] <= layer.flops <= FLOPS_RANGE[1] and cells <= LARGEST_ARRAY_CELLS:
            return attrs.evolve(layer, name=f"{kind}.{index}", channels_first=channels_first)


def _log_uniform(rng: random.Random, low: int, high: int) -> int:
    return round(low * (high / low) ** rng.random())


def _layer(
    rng: random.Random,
    taps: int,
    rank: int = 2,
    channels: tuple[int, int] = (16, 320),
    extents: tuple[int, int] | None = None,
    **fixed: Any,
) -> Layer:
    """Draws from the given ranges every size that is not fixed."""
    drawn = {
        "batch": _log_uniform(rng, 1, 32),
        "extents": tuple(_log_uniform(rng, *extents or EXTENT_RANGES[rank]) for _ in range(rank)),
        "in_channels": _log_uniform(rng, *channels),
        "out_channels": _log_uniform(rng, *channels),
    }
    return Layer(name="", taps=(taps,) * rank, **(drawn | fixed))


def _grouped(rng: random.Random, taps: int, groups: int, width: int) -> Layer:
    channels = groups * width
    return _layer(rng, taps, groups=groups, in_channels=channels, out_channels=channels)


def _one_channel(rng: random.Random, taps: int, rank: int, extents: tuple[int, int]) -> Layer:
    return _layer(rng, taps, rank, channels=(1, 1), extents=extents, batch=1)


def _stem(rng: random.Random) -> Layer:
    taps, colours = rng.choice((3, 5, 7)), rng.choice((1, 3, 3, 4))
    return _layer(rng, taps, channels=(16, 96), extents=(96, 320), in_channels=colours, stride=2)


_KINDS: dict[str, Callable[[random.Random], Layer]] = {
    "3x3": lambda rng: _layer(rng, 3),
    "3x3-deep": lambda rng: _layer(rng, 3, channels=(128, 512), extents=(7, 30)),
    "3x3-batch1": lambda rng: _layer(rng, 3, batch=1),
    "dilated": lambda rng: _layer(rng, 3, extents=(17, 97), dilation=rng.randint(2, 4)),
    "5x5": lambda rng: _layer(rng, 5, channels=(16, 128)),
    "thin": lambda rng: _layer(rng, rng.choice((3, 5)), channels=(4, 15), extents=(20, 200)),
    "strided": lambda rng: _layer(rng, rng.choice((3, 3, 5)), extents=(14, 120), stride=2),
    "stem": _stem,
    "1x1": lambda rng: _layer(rng, 1, channels=(24, 1024)),
    "grouped": lambda rng: _grouped(rng, 3, rng.randint(3, 40), rng.choice((2, 3, 4, 6, 8, 12))),
    "depthwise3": lambda rng: _grouped(rng, 3, _log_uniform(rng, 24, 600), 1),
    "depthwise": lambda rng: _grouped(rng, rng.choice((5, 7, 9)), _log_uniform(rng, 24, 400), 1),
    "3d": lambda rng: _layer(rng, 3, rank=3, channels=(8, 80)),
    "1d": lambda rng: _layer(rng, rng.randrange(3, 16, 2), rank=1),
    "image": lambda rng: _one_channel(rng, rng.randrange(7, 26, 2), 2, (250, 1100)),
    "volume": lambda rng: _one_channel(rng, rng.choice((5, 7, 9)), 3, (35, 110)),
    "float64": lambda rng: _layer(rng, 3, channels=(16, 160), dtype="float64"),
    "float16": lambda rng: _layer(rng, 3, channels=(16, 160), dtype="float16"),
}
