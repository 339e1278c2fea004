"""Times forward convolutions in each dtype, beside tfconv's own in float32 and the best peer's."""

import functools
import time
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

import tfconv as tc
from benchmarks.report import Table, milliseconds, number
from benchmarks.timing import SPINNING_SECONDS, time_in_turns

# The shapes of the input and the filter.
LAYERS = {
    "3x3": ((4, 56, 56, 64), (3, 3, 64, 64)),
    "1x1": ((4, 28, 28, 256), (1, 1, 256, 128)),
    "depthwise": ((4, 56, 56, 96), (3, 3, 1, 96)),
    "image": ((1, 1000, 1000, 1), (5, 5, 1, 1)),
}
DTYPES = ("float32", ml_dtypes.bfloat16, "complex64", "int8", "int16", "int32")
# PyTorch's results are of the operands' dtype, so it needs wider ones for the same sums.
IN_PYTORCH = {"int8": "int32", "int16": "int64"}


def peers(x: np.ndarray, w: np.ndarray) -> Iterator[tuple[str, Callable[[], object]]]:
    dtype = getattr(torch, IN_PYTORCH.get(x.dtype.name, x.dtype.name))
    x, w = x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1)
    pad, groups = w.shape[-1] // 2, x.shape[1] // w.shape[1]
    for layout in (torch.contiguous_format, torch.channels_last):
        operands = (torch.from_numpy(each.real.astype("float32")) for each in (x, w))
        tensors = (each.to(dtype).contiguous(memory_format=layout) for each in operands)
        yield "PyTorch", functools.partial(torch.conv2d, *tensors, padding=pad, groups=groups)
    if x.dtype == np.int8:
        node = helper.make_node("ConvInteger", ["x", "w"], ["y"], pads=[pad] * 4, group=groups)
        given = helper.make_tensor_value_info("x", TensorProto.UINT8, x.shape)
        result = helper.make_tensor_value_info("y", TensorProto.INT32, None)
        weights = numpy_helper.from_array(w.astype("uint8"), "w")
        graph = helper.make_graph([node], "conv", [given], [result], [weights])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        yield "ONNX Runtime", functools.partial(session.run, None, {"x": x.astype("uint8", "C")})


def seconds(call: Callable[[], object]) -> float:
    time.sleep(SPINNING_SECONDS)
    return time_in_turns({"": call})[""]


def main() -> None:
    random = np.random.default_rng(0)
    table = Table("Layer", "dtype    ", "tfconv ms", "vs float32", "Best peer   ", "vs best")
    for name, shapes in LAYERS.items():
        values, times = [random.integers(-99, 99, shape) for shape in shapes], []
        for dtype in DTYPES:
            x, w = (each.astype(dtype) for each in values)
            fed = tc.placeholder(dtype, x.shape)
            ours = tc.Session().compile(tc.conv2D(fed, w, padding="SAME"), [fed])
            times.append(taken := seconds(functools.partial(ours, x)))
            best, peer = min((seconds(call), peer) for peer, call in peers(x, w))
            ratios = number(times[0] / taken, "x"), peer, number(best / taken, "x")
            table.row(name, x.dtype.name, milliseconds(taken), *ratios)


if __name__ == "__main__":
    main()
