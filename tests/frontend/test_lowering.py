import weakref

import numpy as np
import pytest

import tfconv as tc
from tests.frontend.doubles import Call, Draw, SignAndMagnitude, ramp
from tfconv.graph.snapshot import Snapshot
from tfconv.graph.tensor import apply
from tfconv.lowering.lower import lower

X, W = ramp(1, 5, 2), ramp(2, 2, 2)


def test_equal_ops_on_equal_constants_merge():
    x = tc.placeholder("float32", X.shape)
    program, snapshots, _ = lower([tc.conv1D(x, W), tc.conv1D(x, W.copy()), tc.conv1D(x, -W)], [x])
    assert len(program.instructions) == len(snapshots) == 2
    assert program.results[0] == program.results[1] != program.results[2]


def test_constants_that_differ_in_one_cell_stay_apart():
    rows = np.eye(200)
    _, snapshots, _ = lower([tc.constant(row) for row in (*rows, *rows)], [])
    np.testing.assert_array_equal([snapshot.array for snapshot in snapshots], rows)


def test_a_constant_without_a_rival_is_not_read(monkeypatch):
    monkeypatch.delattr(Snapshot, "digest")
    _, snapshots, _ = lower([tc.conv1D(X, W), tc.constant(-X)], [])
    assert len(snapshots) == 3


def test_a_program_ignores_names_sizes_and_data():
    first, *_ = lower([tc.conv1D(X, W, name="y")], [])
    second, *_ = lower([tc.conv1D(ramp(3, 9, 1), ramp(4, 1, 5))], [])
    assert len({first, second}) == 1


def test_the_graph_is_cut_at_feeds_before_merging(session):
    first, second = tc.conv1D(X, W), tc.conv1D(X, W)
    fetches = [tc.cast(first, "float64"), tc.cast(second, "float64")]
    fed, computed = session.run(fetches, {first: np.zeros(first.shape)})
    assert not fed.any()
    assert computed.all()


def test_a_tensor_used_only_for_its_shape_is_not_computed(recorded, engine):
    x = tc.placeholder("float32", [None, None, 2])
    assert recorded.run(tc.shape(tc.conv1D(x, W)), {x: X}).tolist() == [1, 4, 2]
    assert engine.bound == []


def test_a_known_shape_needs_no_feed(session):
    assert session.run(tc.shape(tc.placeholder("float32", [2, 3]))).tolist() == [2, 3]
    with pytest.raises(tc.ArgumentError, match="no feed for the placeholder 'x'"):
        session.run(tc.shape(tc.placeholder("float32", [None], name="x")))


def test_one_output_may_be_fed_while_another_is_computed(session):
    node = apply(SignAndMagnitude(), [tc.constant([-2.0])])
    outputs = [node.output(0), node.output(1)]
    assert session.run(outputs) == [-1, 2]
    assert session.run(outputs, {outputs[0]: [7]}) == [7, 2]


def test_only_pure_ops_merge(session):
    seen = []
    value, draw = tc.constant([1.0]), Draw(np.random.default_rng(0))
    assert session.run([apply(Call(seen.append), [value]) for _ in range(2)]) == [None, None]
    assert len(seen) == 2
    first, second = session.run([apply(draw).output(), apply(draw).output()])
    assert first != second


def test_intermediates_are_released_after_their_last_use(session):
    references, alive = [], []
    early = tc.conv1D(X, W)
    remember = apply(Call(lambda array: references.append(weakref.ref(array))), [early])
    look = apply(Call(lambda _: alive.append(references[0]() is not None)), [tc.conv1D(early, W)])
    session.run([remember, look])
    assert alive == [False]
