"""Index tables: small ops whose results follow from sizes alone, for gathers to read."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from tfconv.graph.errors import ShapeError
from tfconv.graph.op import Op
from tfconv.graph.spec import Spec, is_known
from tfconv.graph.tensor import Tensor, apply
from tfconv.ops.array import SIZE_DTYPE
from tfconv.ops.folding import integers
from tfconv.ops.padding import AxisPadding, padded_axis
from tfconv.ops.shaping import Size, as_sizes

COORDINATES = (
    "half_pixel",
    "align_corners",
    "asymmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
)
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_ceil": lambda positions: np.floor(positions + 0.5),
    "round_prefer_floor": lambda positions: np.ceil(positions - 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Table(Op):
    """A vector that is a function of the one operand, a vector of sizes."""

    __slots__ = ()

    size_operands = (0,)
    differentiable = False

    @property
    def dtype(self) -> np.dtype:
        return SIZE_DTYPE

    @abc.abstractmethod
    def length(self, sizes: Sequence[int]) -> int:
        """Checks the sizes and counts the entries."""

    @abc.abstractmethod
    def entries(self, sizes: Sequence[int]) -> np.ndarray: ...

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        sizes = integers(operands[0], 1, f"{self.kind}: sizes")
        if not is_known(sizes):
            return (Spec(self.dtype, (None,)),)
        result = Spec(self.dtype, (self.length(sizes),))
        return (result.holding(self.entries(sizes)) if result.may_hold_values else result,)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return (self.entries(operands[0].tolist()),)

    def of(self, *sizes: Size) -> Tensor:
        return apply(self, [as_sizes(sizes, f"{self.kind}: sizes")]).output()


@attrs.frozen
class Range(Table):
    """0, 1, 2 and so on. Sizes: [count]."""

    def length(self, sizes: Sequence[int]) -> int:
        return max(sizes[0], 0)

    def entries(self, sizes: Sequence[int]) -> np.ndarray:
        return np.arange(sizes[0], dtype=SIZE_DTYPE)


@attrs.frozen
class WindowPads(Table):
    """The cells before and after an axis that a padding mode adds. Sizes: [extent, taps]."""

    padding: AxisPadding
    stride: int
    dilation: int

    def length(self, sizes: Sequence[int]) -> int:
        return 2

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        return (super().infer(operands)[0]._replace(shape=(2,)),)

    def entries(self, sizes: Sequence[int]) -> np.ndarray:
        axis = padded_axis(sizes[0], sizes[1], self.stride, self.dilation, self.padding)
        # An empty axis has no boundary, but needs none if it has no windows.
        needed = axis.extent or axis.positions
        return np.array((axis.before, axis.after) if needed else (0, 0), SIZE_DTYPE)


@attrs.frozen
class BoundaryIndices(Table):
    """The cell that each cell of a padded axis repeats. Sizes: [extent, before, after]."""

    mode: str  # reflect, symmetric, edge or wrap

    @property
    def kind(self) -> str:
        return "boundary"

    def length(self, sizes: Sequence[int]) -> int:
        total = sum(sizes)
        if total < 0 or (total and not sizes[0]):
            raise ShapeError(
                f"boundary: an axis of {sizes[0]} cells cannot be padded by {tuple(sizes[1:])} in "
                f"mode {self.mode!r}, which repeats the cells that it has"
            )
        return total

    def entries(self, sizes: Sequence[int]) -> np.ndarray:
        extent, before, after = sizes
        cells = np.arange(-before, extent + after, dtype=SIZE_DTYPE)
        if self.mode == "edge" or extent <= 1:
            return np.asarray(cells.clip(0, extent - 1))
        if self.mode == "wrap":
            return cells % extent
        repeats_edge = int(self.mode == "symmetric")
        period = 2 * (extent - 1 + repeats_edge)
        cells %= period
        return np.where(cells < extent, cells, period - repeats_edge - cells)


@attrs.frozen
class ResizeTable(Table):
    """Where each cell of a resized axis lies in the original one.

    Sizes: [extent, new extent], or just [extent] if there is a scale.
    """

    coordinates: str
    # One of ROUNDINGS for indices, or None for the float64 distance past the "floor" index.
    rounding: str | None
    scale: float | None = None

    @property
    def kind(self) -> str:
        return "resize"

    @property
    def dtype(self) -> np.dtype:
        return SIZE_DTYPE if self.rounding else np.dtype(np.float64)

    def length(self, sizes: Sequence[int]) -> int:
        count = sizes[1] if self.scale is None else math.floor(sizes[0] * self.scale)
        if count < 0 or (count and not sizes[0]):
            raise ShapeError(f"resize: an axis of {sizes[0]} cells cannot take the size {count}")
        return count

    def entries(self, sizes: Sequence[int]) -> np.ndarray:
        positions = self._positions(sizes[0], self.length(sizes)).clip(0, sizes[0] - 1)
        if self.rounding is None:
            return np.asarray(positions % 1)
        return ROUNDINGS[self.rounding](positions).astype(SIZE_DTYPE)

    def _positions(self, extent: int, count: int) -> np.ndarray:
        cells = np.arange(count, dtype=np.float64)
        # Dividing last keeps positions that are exactly whole or half so.
        old, new = (extent, max(count, 1)) if self.scale is None else (1, self.scale)
        match self.coordinates:
            case "align_corners":
                return cells * (extent - 1) / max(count - 1, 1)
            case "asymmetric":
                return cells * old / new
            case "tf_half_pixel_for_nn":
                return (cells + 0.5) * old / new
            case "pytorch_half_pixel" if count == 1:
                return cells
            case _:
                return (cells + 0.5) * old / new - 0.5
