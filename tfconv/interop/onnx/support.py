"""Checking a model against the ops that tfconv has, and against ONNX's schemas."""

from __future__ import annotations

import collections
import functools

import onnx
from onnx import checker, defs

from tfconv.interop.errors import InvalidModelError, UnsupportedError
from tfconv.interop.onnx.functions import inlined
from tfconv.interop.onnx.importers import CONVERTERS
from tfconv.interop.onnx.reading import all_nodes

OLDEST_OPSET = 11
# Ops that changed by that opset, but whose earlier versions mean the same, and since when.
_READ_SINCE = {
    **dict.fromkeys(("AveragePool", "Concat", "Constant", "Conv", "ConvTranspose", "Flatten"), 1),
    **dict.fromkeys(("Gather", "MaxPool", "Softmax", "Squeeze", "Unsqueeze"), 1),
    "Gemm": 7,
}
_DOMAINS = ("", "ai.onnx")


def supported(model: onnx.ModelProto) -> tuple[onnx.ModelProto, int]:
    """The model with its functions inlined, and its opset. It raises unless every op is known."""
    model = inlined(model)
    opset = max((each.version for each in model.opset_import if each.domain in _DOMAINS), default=0)
    if opset > defs.onnx_opset_version():
        raise UnsupportedError(
            f"the model has opset {opset}, but the installed onnx knows only up to "
            f"{defs.onnx_opset_version()}; upgrade it, or export with a lower opset"
        )
    missing = collections.Counter(_if_missing(node, opset) for node in all_nodes(model.graph))
    if listed := ", ".join(f"{name} ({count})" for name, count in sorted(missing.items()) if name):
        advice = f"; export with opset {OLDEST_OPSET} or later" if opset < OLDEST_OPSET else ""
        raise UnsupportedError(f"the model uses ops that tfconv lacks: {listed}{advice}")
    for node in all_nodes(model.graph):
        if not node.output:
            raise InvalidModelError(f"{describe(node)} has no output")
    return model, opset


def check_node(node: onnx.NodeProto, opset: int) -> None:
    """Checks the counts of operands, and the names and types of attributes."""
    # The checker would copy a constant's data, and cannot see the names around a nested graph.
    if node.op_type in ("Constant", "If") or schema(node.op_type, opset) is None:
        return
    context = checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, dict.fromkeys(_DOMAINS, opset)
    try:
        checker.check_node(node, context)
    except checker.ValidationError as error:
        raise InvalidModelError(str(error).partition("\n")[0]) from None


@functools.lru_cache(1024)
def schema(op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, max(opset, 0))
    except defs.SchemaError:
        return None


def describe(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or ', '.join(node.output)!r}"


def _if_missing(node: onnx.NodeProto, opset: int) -> str:
    """What to call the node's op if tfconv lacks it, and otherwise ""."""
    kind = node.op_type
    if node.domain not in _DOMAINS:
        return f"{node.domain}.{kind}"
    if kind not in CONVERTERS:
        return kind or "an unnamed op"
    oldest = schema(kind, OLDEST_OPSET)
    since = _READ_SINCE.get(kind, oldest.since_version if oldest else OLDEST_OPSET)
    return "" if opset >= since else f"{kind} of opset {opset}"
