"""The descriptors of the convolution ops, and their one shape rule.

Each op is stated as the forward convolution that it belongs to: an input, a filter and an output,
of which it is given two, or their sizes, and computes the third.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

import attrs
import numpy as np

from tfconv.graph.dtypes import kind_of
from tfconv.graph.errors import DTypeError, ShapeError
from tfconv.graph.op import Op
from tfconv.graph.spec import Shape, Spec, compatible, known
from tfconv.graph.tensor import Node, Tensor, apply
from tfconv.ops import reference
from tfconv.ops.array import shape
from tfconv.ops.geometry import Axis, Convolution, Geometry, Primitive
from tfconv.ops.options import DataFormat, Padding, Pads
from tfconv.ops.padding import AxisPadding, padded_axis, per_axis, transposed_extent

# The result for integers of each size in bytes.
_INTEGER_SUMS = {1: np.int32, 2: np.int64, 4: np.int32, 8: np.int64}

# Bounds the box of cells that windows can address, padding included, so that byte offsets into
# it stay far inside 64 bits in any kernel.
MAX_CELLS = 2**56


def result_dtype(operand: np.dtype) -> np.dtype:
    return np.dtype(_INTEGER_SUMS[operand.itemsize]) if operand.kind in "iu" else operand


def _is_supported(dtype: np.dtype) -> bool:
    return dtype.itemsize <= {"u": 2, "i": 8, "f": 8, "c": 16}.get(kind_of(dtype), 0)


@attrs.frozen
class ConvolutionOp(Op):
    builder: str
    padding: Padding | Pads
    data_format: DataFormat
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    boundary: str = "constant"
    # The filter is [taps..., channels, multiplier], and each channel is a group.
    depthwise: bool = False

    primitive: ClassVar[Primitive]
    # The operands in order, as the builders name them.
    operand_names: ClassVar[tuple[str, ...]]
    # Which operands the primitive takes, in its own order.
    data_operands: ClassVar[tuple[int, int]]
    # What messages call the forward convolution's input, filter and output.
    roles: ClassVar[tuple[str, str, str]]

    @property
    def kind(self) -> str:
        return self.builder

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.strides)

    def infer(self, operands: Sequence[Spec]) -> tuple[Spec, ...]:
        for index in self.data_operands:
            self._check_data(self.operand_names[index], operands[index])
        input, filter, given = self._forward_shapes(operands)
        output = self._output_shape(input, filter)
        if given is not None and not compatible(given, output):
            raise ShapeError(
                f"{self.kind}: {self.roles[2]} has shape {list(given)}, but convolving "
                f"{self.roles[0]} {list(input)} with {self.roles[1]} {list(filter)} gives "
                f"{list(output)}; check that padding, strides, dilations and data_format are "
                f"those of the forward convolution, and the filter is {self._layout('filter')}"
            )
        if self.primitive is not Primitive.FORWARD:
            output = input if self.primitive is Primitive.INPUT_GRADIENT else filter
        return (Spec(result_dtype(operands[self.data_operands[0]].dtype), output),)

    def convolution(self, operands: Sequence[Spec], result: Spec) -> Convolution:
        """The primitive that computes this op, once `infer` has passed with every size known."""
        assert self.boundary == "constant", "boundary.without_boundary rewrites the others"
        input, filter, _ = self._forward_shapes(operands)
        batch, extents, channels = self.data_format.split(input)
        *taps, depth, outputs = known(filter)
        if self.depthwise:
            depth, outputs = min(channels, 1), channels * outputs
        groups = channels // depth if depth else 1
        axes = tuple(map(padded_axis, extents, taps, self.strides, self.dilations, self._paddings))
        channels_first = self.data_format is DataFormat.CHANNEL_FIRST
        geometry = Geometry(batch, axes, groups, depth, outputs // groups, channels_first)
        return Convolution(self.primitive, geometry, result.dtype, known(result.shape))

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        specs = [Spec.of(operand) for operand in operands]
        convolution = self.convolution(specs, self.infer(specs)[0])
        return (reference.convolve(convolution, *(operands[i] for i in self.data_operands)),)

    def gradient(self, node: Node, index: int, *upstream: Tensor) -> Tensor:
        # The three primitives are the partial derivatives of one sum over (x, w, dy). So with the
        # upstream gradient in the place of this op's result, each is one of the other two.
        first, second = (node.inputs[position] for position in self.data_operands)
        for_first = index == self.data_operands[0]
        match self.primitive:
            case Primitive.FORWARD:
                x, w, dy = first, second, upstream[0]
                wanted = Primitive.INPUT_GRADIENT if for_first else Primitive.FILTER_GRADIENT
            case Primitive.INPUT_GRADIENT:
                x, w, dy = upstream[0], second, first
                wanted = Primitive.FORWARD if for_first else Primitive.FILTER_GRADIENT
            case Primitive.FILTER_GRADIENT:
                x, w, dy = first, upstream[0], second
                wanted = Primitive.INPUT_GRADIENT if for_first else Primitive.FORWARD
        match wanted:
            case Primitive.FORWARD:
                inputs = [x, w]
            case Primitive.INPUT_GRADIENT:
                inputs = [shape(x), w, dy]
            case Primitive.FILTER_GRADIENT:
                inputs = [x, shape(w), dy]
        return apply(self.sibling(wanted), inputs).output()

    def sibling(self, primitive: Primitive) -> ConvolutionOp:
        """The op with these attributes that computes `primitive`, under its builder's name."""
        op_type, mirrored, generic = _FAMILY[primitive]
        if self.depthwise:
            builder = f"depthwiseConv2dNative{mirrored}"
        elif self.builder.startswith(f"conv{self.rank}D"):
            builder = f"conv{self.rank}D{mirrored}{'V2' if mirrored and self.rank == 3 else ''}"
        else:
            builder = generic
        return op_type(**attrs.asdict(attrs.evolve(self, builder=builder), recurse=False))

    @abc.abstractmethod
    def _forward_shapes(self, operands: Sequence[Spec]) -> tuple[Shape, Shape, Shape | None]:
        """The forward convolution's input and filter, and its output if that is an operand."""

    @property
    def _paddings(self) -> tuple[AxisPadding, ...]:
        return per_axis(self.padding, self.rank)

    def _check_data(self, name: str, operand: Spec) -> None:
        if not _is_supported(operand.dtype):
            raise DTypeError(
                f"{self.kind}: {name} is {operand.dtype}, but convolutions take floats of up to 64 "
                "bits, complex numbers of those, signed integers, uint8 and uint16; convert it "
                f"with tc.cast({name}, 'float32')"
            )
        if len(operand.shape) != self.rank + 2:
            raise ShapeError(
                f"{self.kind}: {name} has shape {list(operand.shape)} of rank "
                f"{len(operand.shape)}, but must have rank {self.rank + 2}: "
                f"{self._layout(name)}; add any missing axis with extent 1, or see "
                "tfconv.interop.scipy for plain arrays"
            )

    def _layout(self, name: str) -> str:
        if name.startswith("filter"):
            channels = ["channels", "multiplier"] if self.depthwise else self._filter_channels()
            return f"[{', '.join(['taps'] * self.rank + channels)}]"
        return f"[{', '.join(self.data_format.join('batch', ['extent'] * self.rank, 'channels'))}]"

    def _filter_channels(self) -> list[str]:
        return ["in / groups", "out"]

    def _output_shape(self, input: Shape, filter: Shape) -> Shape:
        batch, extents, channels = self.data_format.split(input)
        outputs = self._output_channels(input, filter, channels)
        axes = list(self._axes(input, filter, extents))
        cells = math.prod(
            max(axis.padded_extent, axis.reach) + max(axis.stride, axis.dilation)
            for axis in axes
            if axis
        )
        if cells * (batch or 1) * max(channels or 1, outputs or 1) > MAX_CELLS:
            raise ShapeError(
                f"{self.kind}: with {self.roles[1]} {list(filter)}, padding {self.padding}, "
                f"strides {self.strides} and dilations {self.dilations}, the windows over "
                f"{self.roles[0]} {list(input)} span more than the limit of 2**56 cells"
            )
        positions = [
            axis.positions if axis else self._positions_for_any_filter(index, extents[index])
            for index, axis in enumerate(axes)
        ]
        return self.data_format.join(batch, positions, outputs)

    def _output_channels(self, input: Shape, filter: Shape, channels: int | None) -> int | None:
        depth, outputs = filter[-2:]
        if self.depthwise:
            if compatible((channels,), (depth,)):
                depth = channels if depth is None else depth
                return None if depth is None or outputs is None else depth * outputs
            problem = f"the filter is for {depth}"
        elif depth == 0:
            problem = "the filter's depth is 0"
        elif channels is None or depth is None:
            return outputs
        elif channels == 0 or channels % depth:
            problem = f"that is not a positive multiple of the filter's depth of {depth}"
        elif outputs is not None and outputs % (channels // depth):
            problem = f"its {channels // depth} groups do not divide the filter's last extent"
        else:
            return outputs
        count = "" if channels is None else f"{channels} "
        raise ShapeError(
            f"{self.kind}: {self.roles[0]} {list(input)} does not fit {self.roles[1]} "
            f"{list(filter)}: it has {count}channels, and {problem}; filters are laid out as "
            f"{self._layout('filter')}, and data_format makes data {self._layout('input')}"
        )

    def _axes(self, input: Shape, filter: Shape, extents: Shape) -> Iterator[Axis | None]:
        """Each spatial axis, checked, or None where a size is unknown."""
        if 0 in filter[:-2]:
            raise ShapeError(
                f"{self.kind}: {self.roles[1]} {list(filter)} is empty; "
                "it needs at least one tap on each spatial axis"
            )
        for index, padding in enumerate(self._paddings):
            extent, taps = extents[index], filter[index]
            if extent is None or taps is None:
                yield None
                continue
            axis = padded_axis(extent, taps, self.strides[index], self.dilations[index], padding)
            if axis.overhangs:
                raise ShapeError(
                    f"{self.kind}: {self.roles[1]} {list(filter)} spans {axis.reach} cells on "
                    f"spatial axis {index}, but {self.roles[0]} {list(input)} has only "
                    f"{axis.padded_extent} with its padding; use padding='SAME', a smaller "
                    "filter or dilation, or check data_format"
                )
            yield axis

    def _positions_for_any_filter(self, index: int, extent: int | None) -> int | None:
        if extent is None or self.padding not in (Padding.SAME, Padding.CAUSAL):
            return None
        return padded_axis(extent, 1, self.strides[index], 1, Padding.SAME).positions

    def _sizes(self, name: str, sizes: Spec, *, may_be_spatial: bool = False) -> Shape:
        """The entries of a sizes operand, as far as they are known."""
        if sizes.dtype.kind not in "iu":
            raise DTypeError(f"{self.kind}: {name} must be integers, not {sizes.dtype}")
        lengths = (self.rank + 2, self.rank) if may_be_spatial else (self.rank + 2,)
        if not any(compatible(sizes.shape, (length,)) for length in lengths):
            got = f"has shape {list(sizes.shape)}"
            raise ShapeError(
                f"{self.kind}: {name} {got if sizes.values is None else f'is {list(sizes.values)}'}"
                f", but must be a vector of {self.rank + 2} sizes, {self._layout(name)}"
                + (f", or just the {self.rank} extents" if may_be_spatial else "")
            )
        values = sizes.values or (None,) * (sizes.shape[0] or self.rank + 2)
        if any(value is not None and value < 0 for value in values):
            raise ShapeError(
                f"{self.kind}: {name} {list(values)} has a negative size; "
                "tc.shape(x) gives the sizes of a tensor with unknown extents"
            )
        return values

    def _input_shape(self, sizes: Shape, filter: Shape, output: Shape) -> Shape:
        """Completes sizes that give only the extents, or whose batch is unknown."""
        if len(sizes) == self.rank:
            return self.data_format.join(output[0], sizes, filter[-2])
        return (output[0], *sizes[1:]) if sizes[0] is None else sizes


@attrs.frozen
class Conv(ConvolutionOp):
    primitive = Primitive.FORWARD
    operand_names = ("input", "filter")
    data_operands = (0, 1)
    roles = ("input", "filter", "output")

    def _forward_shapes(self, operands: Sequence[Spec]) -> tuple[Shape, Shape, None]:
        input, filter = operands
        return input.shape, filter.shape, None


@attrs.frozen
class ConvBackpropInput(ConvolutionOp):
    primitive = Primitive.INPUT_GRADIENT
    operand_names = roles = ("input_sizes", "filter", "out_backprop")
    data_operands = (2, 1)
    size_operands = (0,)

    def _forward_shapes(self, operands: Sequence[Spec]) -> tuple[Shape, Shape, Shape]:
        input_sizes, filter, output = operands
        sizes = self._sizes("input_sizes", input_sizes, may_be_spatial=True)
        return self._input_shape(sizes, filter.shape, output.shape), filter.shape, output.shape


@attrs.frozen
class ConvBackpropFilter(ConvolutionOp):
    primitive = Primitive.FILTER_GRADIENT
    operand_names = roles = ("input", "filter_sizes", "out_backprop")
    data_operands = (0, 2)
    size_operands = (1,)

    def _forward_shapes(self, operands: Sequence[Spec]) -> tuple[Shape, Shape, Shape]:
        input, filter_sizes, output = operands
        return input.shape, self._sizes("filter_sizes", filter_sizes), output.shape


@attrs.frozen
class ConvTranspose(ConvolutionOp):
    """The input gradient under other names. Its last operand may be left out."""

    primitive = Primitive.INPUT_GRADIENT
    operand_names = ("input", "filter", "output_shape")
    data_operands = (0, 1)
    size_operands = (2,)
    roles = ("output_shape", "filter", "input")

    def _forward_shapes(self, operands: Sequence[Spec]) -> tuple[Shape, Shape, Shape]:
        input, filter = operands[0].shape, operands[1].shape
        if len(operands) == 3:
            sizes = self._sizes("output_shape", operands[2], may_be_spatial=True)
        else:
            sizes = tuple(self._default_extents(input, filter))
        return self._input_shape(sizes, filter, input), filter, input

    def _default_extents(self, input: Shape, filter: Shape) -> Iterator[int | None]:
        _, positions, _ = self.data_format.split(input)
        for index, padding in enumerate(self._paddings):
            count, taps = positions[index], filter[index]
            if count is None or not taps:
                yield None
                continue
            stride, dilation = self.strides[index], self.dilations[index]
            extent = transposed_extent(count, taps, stride, dilation, padding)
            if extent < 0:
                raise ShapeError(
                    f"{self.kind}: padding {self.padding} crops more than the whole result of "
                    f"input {list(input)} and filter {list(filter)} on spatial axis {index}"
                )
            yield extent

    def _filter_channels(self) -> list[str]:
        return ["out / groups", "in"]


# Each primitive's op, the suffix of its mirrored builders, and its builder for any rank.
_FAMILY: dict[Primitive, tuple[type[ConvolutionOp], str, str]] = {
    Primitive.FORWARD: (Conv, "", "conv"),
    Primitive.INPUT_GRADIENT: (ConvBackpropInput, "BackpropInput", "conv_backprop_input"),
    Primitive.FILTER_GRADIENT: (ConvBackpropFilter, "BackpropFilter", "conv_backprop_filter"),
}
