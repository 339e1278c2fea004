"""Real TensorFlow runs what is exported, and what it froze gives the same results here."""

import importlib.util

import numpy as np
import pytest

import tfconv as tc
from tests.interop import graphdef_cases as cases
from tests.interop import tensorflow_side
from tests.processes import call_in_fresh_process, run_example_in
from tfconv.interop import graphdef

pytestmark = [
    pytest.mark.peer,
    pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs TensorFlow"),
]

# oneDNN replaces only the float32 kernels, so float64 shows the plain ones.
SETTINGS = [("float32", False), ("float64", True)]
TOLERANCES = {"float16": 5e-3, "float32": 2e-5, "float64": 1e-12}
EXPORTS = [(name, dtype, unknown) for name in cases.CASES for dtype, unknown in SETTINGS]
EXPORTS += [(name, "float32", True) for name in ("small_cnn", "3d-causal", "depthwise-dilated")]
EXPORTS += [(name, "float16", False) for name in ("2d-same", "3d-same", "depthwise-same")]


@pytest.fixture(scope="module")
def exported():
    """For each export, TensorFlow's outcome and tfconv's results."""
    jobs, expected = {}, {}
    with tc.Session("numpy") as session:
        for name, dtype, unknown in EXPORTS:
            fetches, feeds = cases.build(name, unknown, dtype)
            data = graphdef.as_graph_def(fetches).SerializeToString()
            by_name = {x.name: array for x, array in feeds.items()}
            jobs[name, dtype, unknown] = data, [y.name for y in fetches], by_name
            expected[name, dtype, unknown] = session.run(fetches, feeds)
    return call_in_fresh_process(tensorflow_side.run_graphs, jobs, timeout=600), expected


@pytest.fixture(scope="module")
def frozen():
    return call_in_fresh_process(tensorflow_side.frozen_graphs, timeout=600)


@pytest.mark.parametrize(("name", "dtype", "unknown"), EXPORTS)
def test_tensorflow_runs_the_export(exported, name, dtype, unknown):
    outcome, expected = (each[name, dtype, unknown] for each in exported)
    assert not isinstance(outcome, str), outcome
    cases.assert_all_close(outcome, expected, TOLERANCES[dtype])


@pytest.mark.parametrize("name", ["classifier", "segmenter", "volumes", "raw-ops"])
@pytest.mark.parametrize("session_options", ["numpy", "auto"], indirect=True)
def test_a_frozen_model_loads_and_matches(frozen, session, name):
    data, x, expected = frozen[name]
    model = graphdef.load(data)
    assert set(model.outputs) == set(expected)
    results = session.run(model.outputs, {model.inputs["x"]: x})
    cases.assert_all_close([results[key] for key in expected], expected.values(), 2e-5)


def frozen_by_the_docs():
    return run_example_in("graphdef.md")["data"]


def test_the_docs_freeze_a_model_that_loads():
    (y,) = graphdef.load(call_in_fresh_process(frozen_by_the_docs, timeout=600)).outputs.values()
    assert y.shape == (None, 222, 222, 8)


def test_tensorflow_wraps_int32_alike():
    x, w = (
        np.arange(2**30, 2**30 + 36, dtype="int32").reshape(s) for s in [(1, 3, 6, 2), (3, 3, 2, 2)]
    )
    y = tc.conv2D(x, w, padding="SAME")
    fetches = [y, tc.conv2DBackpropInput(x.shape, w, y, padding="SAME")]
    job = graphdef.as_graph_def(fetches).SerializeToString(), [each.name for each in fetches], {}
    outcomes = call_in_fresh_process(tensorflow_side.run_graphs, {"": job}, timeout=600)
    np.testing.assert_array_equal(outcomes[""], tc.evaluate(fetches))
