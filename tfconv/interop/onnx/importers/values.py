"""Constants, casts and ops that pass a value on."""

from __future__ import annotations

import numpy as np

import tfconv as tc
from tfconv.graph.tensor import Tensor
from tfconv.interop.compositions import progression
from tfconv.interop.errors import UnsupportedError
from tfconv.interop.onnx.arrays import dtype_of
from tfconv.interop.onnx.importers.call import Call, Converter
from tfconv.ops.array import as_type


def _constant(call: Call) -> Tensor:
    [(form, value)] = call.attributes.items()
    if form == "value":
        return call.context.constant(value)
    if not form.startswith(("value_float", "value_int")):
        raise UnsupportedError(f"tfconv has no constants of the kind {form!r}")
    return tc.constant(np.array(value, "float32" if "float" in form else "int64"))


def _constant_of_shape(call: Call) -> Tensor:
    value = call.get("value")
    cell = np.float32(0) if value is None else tc.reshape(call.context.constant(value), [])
    return tc.broadcast_to(cell, call[0])


def _dropout(call: Call) -> list[Tensor]:
    if call.setting("training_mode", 2) and call.setting("ratio", 1) != 0:
        raise UnsupportedError("it is in training mode; export the model for inference")
    return [call[0], tc.ones_like(call[0], bool)]


def _if(call: Call) -> list[Tensor]:
    """PyTorch writes one to squeeze an axis whose extent it does not know."""
    taken = call.context.value(call[0], "its condition").item()
    return call.context.branch(call.get("then_branch" if taken else "else_branch"))


CONVERTERS: dict[str, Converter] = {
    "Cast": lambda call: as_type(call[0], dtype_of(call.get("to"), "its target")),
    "CastLike": lambda call: as_type(call[0], call[1].dtype),
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Dropout": _dropout,
    "Identity": lambda call: call[0],
    "If": _if,
    "Range": lambda call: progression(*call.tensors),
}
