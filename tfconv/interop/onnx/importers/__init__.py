"""One converter for each ONNX op, from a `Call` to the tensors of its outputs."""

from tfconv.interop.onnx.importers import (
    arithmetic,
    indexing,
    layers,
    recurrent,
    reductions,
    resize,
    shapes,
    sliding,
    values,
)
from tfconv.interop.onnx.importers.call import Converter

CONVERTERS: dict[str, Converter] = {
    op_type: converter
    for family in (
        arithmetic,
        indexing,
        layers,
        recurrent,
        reductions,
        resize,
        shapes,
        sliding,
        values,
    )
    for op_type, converter in family.CONVERTERS.items()
}
