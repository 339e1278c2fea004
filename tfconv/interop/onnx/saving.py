"""Writing a graph as an ONNX file."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tfconv as tc
from tfconv.files import PathLike, as_path, replacing
from tfconv.graph.names import UniqueNames
from tfconv.graph.nesting import Tensors, named_tensors
from tfconv.graph.tensor import Tensor, ordered
from tfconv.interop.freezing import frozen_values
from tfconv.interop.onnx.arrays import element_type_of
from tfconv.interop.onnx.exporters.emitting import IR_VERSION, OPSET
from tfconv.interop.onnx.outline import mark_external
from tfconv.interop.onnx.translation import Translation

# A message holds under 2 GiB, and this leaves room for the nodes.
MOST_EMBEDDED_BYTES = 2**31 - 2**26
# Shape inference reads small tensors, and does not look in other files.
SMALLEST_EXTERNAL_BYTES = 1024


def save(
    path: PathLike, inputs: Tensors, outputs: Tensors, session: tc.Session | None = None
) -> None:
    """Writes the graph from `inputs` to `outputs`. A failure leaves an existing file as it was.

    Args:
        path: the file. Weights of 2 GiB or more go to a second file beside it.
        inputs: a tensor, a list of them, or a dict by the names that they should have.
        outputs: likewise.
        session: holds the values of the graph's variables, if it has any.
    """
    path, names = as_path(path, "onnx.save: path"), UniqueNames()
    named_inputs = named_tensors(inputs, "onnx.save: inputs", names)
    named_outputs = named_tensors(outputs, "onnx.save: outputs", names)
    if not named_outputs or len(set(named_inputs.values())) < len(named_inputs):
        raise tc.ArgumentError("onnx.save: give at least one output, and each input only once")
    fed = set(named_inputs.values())
    nodes = ordered([each.node for each in named_outputs.values() if each not in fed], cut=fed)
    variables = frozen_values(nodes, session, "onnx.save")
    translation = Translation(named_inputs, named_outputs, variables)
    model = helper.make_model(
        helper.make_graph(
            translation.nodes, "tfconv", _declared(named_inputs), _declared(named_outputs)
        ),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="tfconv",
        producer_version=tc.__version__,
    )
    _write(path, model, translation.weights)


def _declared(tensors: Mapping[str, Tensor]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, element_type_of(tensor.dtype), tensor.spec.shape)
        for name, tensor in tensors.items()
    ]


def _write(path: Path, model: onnx.ModelProto, weights: Mapping[str, np.ndarray]) -> None:
    too_large = sum(array.nbytes for array in weights.values()) > MOST_EMBEDDED_BYTES
    external = {
        n: a for n, a in weights.items() if too_large and a.nbytes >= SMALLEST_EXTERNAL_BYTES
    }
    for name, array in weights.items():
        if name not in external:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    # Under a new name, so that the model being replaced stays whole until the last moment.
    data_path = path.with_name(f"{path.name}.{secrets.token_hex(4)}.data")
    try:
        if external:
            model.graph.initializer.extend(_write_external(data_path, external))
        with replacing(path) as file:
            file.write(model.SerializeToString())
    except Exception:
        data_path.unlink(missing_ok=True)
        raise


def _write_external(path: Path, weights: Mapping[str, np.ndarray]) -> list[onnx.TensorProto]:
    tensors = []
    with replacing(path) as file:
        for name, array in weights.items():
            element_type = element_type_of(array.dtype)
            tensors.append(onnx.TensorProto(name=name, dims=array.shape, data_type=element_type))
            mark_external(tensors[-1], path.name, file.tell(), array.nbytes)
            file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
    return tensors
