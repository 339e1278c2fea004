"""Checkpoints and layers whose checksums hold but whose contents are wrong, and full disks."""

import contextlib
import copy
import functools
import json

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import tfconv as tc
from tests.processes import linux_only
from tests.training.support import Classifier
from tfconv import nn, storage, train
from tfconv.nn import saving
from tfconv.train import checkpoints

ABSURD = [None, True, -1, 0, 2**40, 10**30, 1.5, "x", [], {}, [1] * 70, {"same_as": 0}]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from places(value)


@settings(max_examples=100)
@given(random=st.randoms(use_true_random=True))
def test_a_changed_setting_gives_a_layer_or_one_of_our_errors(path, random):
    nn.save(Classifier.build().model, path, weights=False)
    arrays, details = saving.FORMAT.read(path)
    holder, key = random.choice(list(places(details)))
    holder[key] = copy.deepcopy(random.choice(ABSURD))
    saving.FORMAT.write(path, arrays, details)
    with contextlib.suppress(tc.Error):
        assert isinstance(nn.load(path), nn.Layer)


def sequence(*steps):
    return {"layer": "Sequential", "settings": {"layers": steps}}


def nested(levels, innermost):
    return functools.reduce(lambda inner, _: sequence(inner), range(levels), innermost)


def doubling(levels):
    return functools.reduce(
        lambda inner, n: sequence(inner, {"same_as": n}), range(levels), sequence()
    )


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (doubling(40), "20000 layers"),
        ({"layer": "LSTM", "settings": {"hidden": 1, "layers": 2**62}}, "20000 layers"),
        (sequence({"function": "split", "settings": {"num_or_size_splits": 2**25}}), "20000"),
        ({"layer": "Dense", "settings": {"features": 2**31}}, "features in all"),
        (nested(280, sequence()), "too deeply"),
        (nested(100, sequence()), "too deeply"),
        (sequence(nested(60, sequence()), nested(60, {"same_as": 60})), "too deeply"),
        ({"function": "relu", "settings": {}}, "does not describe a layer"),
    ],
)
def test_an_absurd_layer_is_refused(path, layer, message):
    saving.FORMAT.write(path, {}, {"layer": layer, "input": ["float32", [1, 1, 1]]})
    with pytest.raises(storage.InvalidFileError, match=message):
        nn.load(path)


def test_the_deepest_layer_that_is_saved_loads(path):
    layer = functools.reduce(lambda inner, _: nn.Sequential([inner]), range(100), tc.relu)
    with pytest.raises(tc.ArgumentError, match="too deeply"):
        nn.save(layer, path, weights=False)
    layer[0](np.ones(2))
    nn.save(layer[0], path, weights=False)
    assert nn.load(path).is_built


def test_a_layer_that_would_not_load_is_not_saved(path):
    with pytest.raises(tc.ArgumentError, match="features in all"):
        nn.save(nn.Dense(2**31), path, weights=False)


@pytest.mark.parametrize("text", ["", "{", "[]", "{}", "[" * 10**5], ids=lambda text: text[:3])
def test_details_must_be_json_with_the_formats_keys(path, text):
    metadata = {"format": saving.FORMAT.name, "version": "1", "details": text}
    safetensors.numpy.save_file({}, path, metadata | {"crc32": storage._checksum({}, text)})
    with pytest.raises(storage.InvalidFileError, match="damaged"):
        nn.load(path)


@pytest.mark.parametrize(
    ("dtype", "shape"), [("F8_E4M3", [0]), ("BF16", [0]), ("U8", [0] * 70), ("U8", [0, 2**63])]
)
def test_an_array_that_numpy_lacks_is_refused(path, dtype, shape):
    array = {"dtype": dtype, "shape": shape, "data_offsets": [0, 0]}
    metadata = {"format": saving.FORMAT.name, "version": "1"}
    header = json.dumps({"__metadata__": metadata, "w": array}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(storage.InvalidFileError, match="damaged"):
        nn.load(path)


@pytest.mark.parametrize(
    ("step", "extra"), [(None, {}), (-1, {}), (2**62, {}), ("1", {}), (1, {"x": np.ones(1)})]
)
def test_a_refused_checkpoint_changes_neither_session_nor_optimizer(path, step, extra):
    saved, trained, session = tc.variable(np.ones(2), "w"), train.Adam(), tc.Session("numpy")
    trained.slots(saved)
    train.save_checkpoint(path, session, saved, trained)
    arrays, details = checkpoints.FORMAT.read(path)
    checkpoints.FORMAT.write(path, arrays | extra, details | {"random_step": step})

    w, optimizer = tc.variable(np.zeros(2), "w"), train.Adam()
    state = optimizer.state({"w": w})
    with pytest.raises(storage.InvalidFileError, match="nothing here" if extra else "random_step"):
        train.load_checkpoint(path, session, w, optimizer)
    assert (session.run(w).tolist(), session.step) == ([0, 0], 0)
    assert optimizer.state({"w": w}) == state


@linux_only
@pytest.mark.parametrize("kind", ["checkpoint", "layer", "onnx", "graphdef"])
def test_a_save_that_runs_out_of_room_leaves_only_the_earlier_file(path, kind):
    import resource

    if kind in ("onnx", "graphdef"):
        interop = pytest.importorskip(f"tfconv.interop.{kind}", exc_type=ImportError)
    session, layer, x = tc.Session("numpy"), nn.Dense(1000), tc.placeholder("float32", [1, 1000])
    y = layer(x)
    save = {
        "checkpoint": lambda: train.save_checkpoint(path, session, layer),
        "layer": lambda: nn.save(layer, path, session),
        "onnx": lambda: interop.save(path, x, y, session),
        "graphdef": lambda: interop.save(path, y, session),
    }[kind]
    path.write_bytes(b"earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == {path: b"earlier"}
