"""Which of a model's initializers are weights, biases, or a normalisation's scales and offsets.

ONNX does not mark them, so they are told from running statistics, clipping bounds and the
constants of preprocessing by what reads them.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx

# For each layer, the operands that are learned.
_LEARNED = {
    "BatchNormalization": (1, 2),
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "Gemm": (0, 1, 2),
    "GroupNormalization": (1, 2),
    "InstanceNormalization": (1, 2),
    "LayerNormalization": (1, 2),
    "LSTM": (1, 2, 3, 7),
    "MatMul": (0, 1),
    "PRelu": (1,),
}
_AFFINE = ("Add", "Mul")
_REARRANGING = frozenset({"Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
_PICKING = _REARRANGING | {"Pad", "Slice"}  # as exporters arrange an LSTM's gates
# What may lie between a layer and its bias: a scale, or the cropping and shuffling of tf2onnx.
_BEFORE_A_BIAS = _REARRANGING | {"Mul", "Slice", "DepthToSpace"}
_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)

# An operand of a node, as the node's first output and the operand's position.
Use = tuple[str, int]


def parameter_uses(graph: onnx.GraphProto) -> dict[Use, str]:
    """The operands that should read a variable, and that variable's name.

    Exporters store equal tensors once, so one initializer may be both a bias and a running mean.
    Where they name each copy with an Identity node, each copy is a variable of its own.
    """
    shapes = {each.name: each.dims for each in graph.initializer if each.data_type in _FLOATS}
    # For what is made of rearranged initializers: the uses that first read them, and their names.
    origins: dict[str, dict[Use, str]] = {}
    uses: dict[Use, str] = {}
    for node, learned in _learned_operands(graph):
        for index, name in enumerate(node.input):
            shape = shapes.get(name)
            origin = {(node.output[0], index): name} if shape else origins.get(name)
            # Such as the 3 of a hard swish, which tf2onnx stores with the rank of the data.
            is_number = shape and len(shape) > 1 and set(shape) == {1} and node.op_type in _AFFINE
            if origin and index in learned and not is_number:
                uses |= origin
            elif origin and (node.op_type == "Concat" or (index == 0 and node.op_type in _PICKING)):
                is_copy = node.op_type == "Identity" and name in shapes
                renamed = dict.fromkeys(origin, node.output[0]) if is_copy else origin
                origins.setdefault(node.output[0], {}).update(renamed)
    return uses


def _learned_operands(graph: onnx.GraphProto) -> Iterator[tuple[onnx.NodeProto, tuple[int, ...]]]:
    """Each node, with the operands that are learned if they are initializers."""
    producers: dict[str, str] = {}
    # Results of layers and of normalisations spelled out with a square root. What multiplies one
    # is a scale, and what is added to one, or to that product, is a bias.
    affine: set[str] = set()
    for node in graph.node:
        kind, inputs = node.op_type, node.input
        learned = _LEARNED.get(kind, ())
        follows_layer = not affine.isdisjoint(inputs)
        divides_by_root = kind in ("Div", "Reciprocal") and producers.get(inputs[-1]) == "Sqrt"
        if learned or divides_by_root or (follows_layer and kind in _BEFORE_A_BIAS):
            affine.add(node.output[0])
        if kind in _AFFINE and follows_layer:
            learned = (0, 1)
        elif kind == "InstanceNormalization" and producers.get(inputs[0]) == "Reshape":
            # PyTorch's group normalisation: these are ones and zeros, and the real ones follow.
            learned = ()
        producers[node.output[0]] = kind
        yield node, learned
