"""One rule for each of tfconv's ops, from a node to an equal tensor that is nearer to ONNX.

A rule may use `emit` and any other op, so applying the rules over and over leaves only ONNX nodes.
"""

from tfconv.graph.op import Op
from tfconv.interop.onnx.exporters import arithmetic, arrays, recurrent, sliding, tables
from tfconv.interop.onnx.exporters.emitting import Rule

RULES: dict[type[Op], Rule] = (
    arithmetic.RULES | arrays.RULES | recurrent.RULES | sliding.RULES | tables.RULES
)
