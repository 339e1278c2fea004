"""Building small ONNX models, and running them in tfconv and in ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import tfconv as tc
from tfconv.interop import onnx as tc_onnx


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "float32")


def model_of(nodes, inputs, weights=None, opset=22):
    """Float inputs are given by their shapes. The last node's outputs are the model's."""
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, 1, shape) for name, shape in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in nodes[-1].output],
        [numpy_helper.from_array(np.asarray(w), name) for name, w in (weights or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def run_tfconv(source, *arrays, engine="numpy", **options):
    model = tc_onnx.load(source, **options)
    feeds = dict(zip(model.inputs.values(), arrays, strict=True))
    return tc.Session(engine=engine).run(list(model.outputs.values()), feeds)


def run_onnx_runtime(source, *arrays):
    runtime = pytest.importorskip("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    serialised = source.SerializeToString() if hasattr(source, "graph") else source
    session = runtime.InferenceSession(serialised, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return session.run(None, dict(zip(names, arrays, strict=True)))


def assert_all_close(results, expected, tolerance=2e-5):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        scale = np.abs(wanted.astype(float)).max(initial=0)
        np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * scale)
