"""What a contender provides, and the layout changes that several need."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import attrs
import numpy as np

from benchmarks.workloads import Layer, Pass, Problem


@attrs.frozen
class Settings:
    threads: int
    engine: str = "cpu"
    algorithm: str = "auto"


@attrs.frozen
class Kernel:
    """A problem made ready in one library. Only `run` is timed."""

    # From the two operands to the arguments of `run`, in the library's own types and layout.
    load: Callable[[np.ndarray, np.ndarray], tuple[Any, ...]]
    run: Callable[..., Any]
    # From what `run` returns to an array shaped like the reference.
    unload: Callable[[Any], np.ndarray]

    def bind(self, first: np.ndarray, second: np.ndarray) -> Callable[[], Any]:
        return functools.partial(self.run, *self.load(first, second))


# Takes the second operand, so that a constant filter can be packed ahead.
Builder = Callable[[Problem, np.ndarray], Kernel]


class Contender(Protocol):
    def variants(self, problem: Problem) -> dict[str, Builder]:
        """Every way worth trying; none if the library has no such operation."""


def layouts(layer: Layer) -> dict[str, bool]:
    """Values of `channels_first` to try. A channels-first layer leaves no choice."""
    free_choice = {} if layer.channels_first else {"channels last": False}
    return {**free_choice, "channels first": True}


def arrange(array: np.ndarray, channels_first: bool) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(array, -1, 1) if channels_first else array)


def restore(array: Any, channels_first: bool) -> np.ndarray:
    return np.moveaxis(np.asarray(array), 1, -1) if channels_first else np.asarray(array)


def arrange_shape(shape: tuple[Any, ...], channels_first: bool) -> list[Any]:
    return [shape[0], shape[-1], *shape[1:-1]] if channels_first else list(shape)


def declared_shape(problem: Problem, channels_first: bool) -> list[int | None]:
    """The first operand's shape, with None for a length that changes from call to call."""
    shape: list[int | None] = list(problem.shapes[0])
    if problem.sweep:
        shape[-2] = None
    return arrange_shape(tuple(shape), channels_first)


def outputs_first(weights: np.ndarray) -> np.ndarray:
    """[taps..., in, out] as [out, in, taps...]."""
    return np.ascontiguousarray(np.moveaxis(weights, (-1, -2), (0, 1)))


def taps_first_kernel(
    problem: Problem, run: Callable[..., Any], convert: Callable[[np.ndarray], Any] = np.asarray
) -> Kernel:
    """For a library that takes the layer's own layout and TensorFlow's filters.

    `run` takes the first operand alone if the filter is constant.
    """
    channels_first = problem.layer.channels_first
    gives_filter = problem.pass_ is Pass.FILTER_GRADIENT

    def load(first: np.ndarray, second: np.ndarray) -> tuple[Any, ...]:
        operands = [arrange(first, channels_first)]
        if not problem.constant_filter:
            operands.append(arrange(second, channels_first and gives_filter))
        return tuple(map(convert, operands))

    return Kernel(load, run, lambda result: restore(result, channels_first and not gives_filter))


def at_least_2d(build: Builder) -> Builder:
    """Runs a 1-D layer as a 2-D one of height 1, which is where many libraries are fastest."""

    def build_lifted(problem: Problem, second: np.ndarray) -> Kernel:
        layer = problem.layer
        if layer.rank > 1:
            return build(problem, second)
        flat = attrs.evolve(layer, extents=(1, *layer.extents), taps=(1, *layer.taps))
        lifted = attrs.evolve(problem, layer=flat)
        second_shape = lifted.shapes[1]
        kernel = build(lifted, second.reshape(second_shape))
        return Kernel(
            lambda first, second: kernel.load(first[:, None], second.reshape(second_shape)),
            kernel.run,
            lambda result: kernel.unload(result).reshape(problem.shapes[2]),
        )

    return build_lifted
