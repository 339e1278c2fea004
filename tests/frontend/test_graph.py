import copy
import pickle
import threading

import attrs
import numpy as np
import pytest

import tfconv as tc
from tests.frontend.doubles import SignAndMagnitude, ramp
from tfconv.graph.cache import BoundedCache
from tfconv.graph.tensor import apply, ordered


def test_ops_compare_by_value_and_tensors_by_identity():
    x, w = tc.placeholder("float32", [1, 5, 5, 1]), ramp(2, 2, 1, 1)
    first = tc.conv2D(x, w, padding="same", strides=2)
    second = tc.conv2D(x, w, padding=tc.Padding.SAME, strides=[1, 2, 2, 1], data_format="NHWC")
    assert len({first.op, second.op}) == 1
    assert len({first, second}) == 2
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        first.op.padding = tc.Padding.VALID


def test_constants_compare_by_bits():
    assert tc.constant([np.nan]).op == tc.constant([np.nan]).op
    assert tc.constant([0.0]).op != tc.constant([-0.0]).op
    assert tc.constant([0]).op != tc.constant([0.0]).op


@pytest.mark.parametrize("use", [bool, np.asarray])
def test_a_tensor_has_no_value(use):
    with pytest.raises(tc.ArgumentTypeError, match=r"session\.run"):
        use(tc.constant(1.0))


def test_names_and_repr():
    with tc.name_scope("outer"), tc.name_scope("inner"):
        x = tc.placeholder("float32", [-1, 3], name="x")
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.append(tc.constant(1, name="c")))
        thread.start()
        thread.join()
    assert repr(x) == "<Tensor 'outer/inner/x' float32[None, 3] from placeholder>"
    assert elsewhere[0].name == "c"
    assert tc.shape(x).name.startswith("shape_")
    assert tc.shape(x).name != tc.shape(x).name


def test_each_output_has_one_tensor():
    node = apply(SignAndMagnitude(), [tc.constant([1.0])])
    sign, magnitude = node.output(0), node.output(1)
    assert node.output(1) is magnitude
    assert sign.name != magnitude.name


def test_the_flat_form_lists_each_node_once_after_its_inputs():
    x = tc.placeholder("float32", [1, 1, 1])
    tensors = [x]
    for _ in range(100):
        tensors.append(tc.conv1D(tensors[-1], tensors[-1]))
    assert ordered([tensors[-1].node]) == [tensor.node for tensor in tensors]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_tensors_cloned_together_stay_connected(session, clone):
    x = tc.placeholder("float32", [1, None, 1], name="x")
    y, x_clone = clone((tc.conv1D(x, ramp(2, 1, 1)), x))
    assert x_clone is not x
    assert x_clone.name == "x"
    assert session.run(y, {x_clone: ramp(1, 3, 1)}).ravel().tolist() == [5, 8]


def test_a_deep_graph_needs_no_recursion(session):
    x = y = tc.placeholder("float32", [1])
    for _ in range(100_000):
        y = tc.cast(y, "float32")
    assert len(repr(y)) < 100
    x, y = copy.deepcopy(pickle.loads(pickle.dumps((x, y))))
    assert session.run(y, {x: [3]}) == 3


def test_a_deep_group_needs_no_recursion(session):
    v = y = tc.variable(1.0)
    for _ in range(5001):
        y = -y
    update, v = copy.deepcopy(pickle.loads(pickle.dumps((tc.group(tc.assign(v, y)), v))))
    session.run(update)
    assert session.run(v) == -1


def test_a_bounded_cache_keeps_its_newest_entries():
    cache = BoundedCache(8)
    for key in range(100):
        cache.put(key, key)
        assert len(cache) <= 8
    assert set(range(94, 100)) <= set(cache)
