"""Damaged and foreign files, external data, and what `load` offers."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import tfconv as tc
from tests.interop.onnx_models import assert_all_close, model_of, normal, run_tfconv
from tests.processes import run_example_in, run_python
from tfconv.interop.onnx import Backend, InvalidModelError, UnsupportedError, load, outline, save

IMAGES = normal(2, 3, 6, 5)


def classifier():
    nodes = [
        make_node("Sub", ["x", "pixel_mean"], ["centred"]),
        make_node("Mul", ["centred", "pixel_scale"], ["scaled"]),
        make_node("Conv", ["scaled", "w", "b"], ["conv"], pads=[1, 1, 1, 1]),
        make_node("BatchNormalization", ["conv", "scale", "offset", "mean", "variance"], ["norm"]),
        make_node("Clip", ["norm", "low", "high"], ["active"]),
        make_node("GlobalAveragePool", ["active"], ["pooled"]),
        make_node("Reshape", ["pooled", "flat"], ["features"]),
        make_node("Transpose", ["dense"], ["dense_t"]),
        make_node("MatMul", ["features", "dense_t"], ["product"]),
        make_node("Add", ["dense_bias", "product"], ["y"]),
    ]
    shapes = {"w": (4, 3, 3, 3), "dense": (2, 4), "dense_bias": (2,)}
    shapes |= dict.fromkeys(("b", "scale", "offset", "mean", "variance"), (4,))
    shapes |= dict.fromkeys(("pixel_mean", "pixel_scale"), (3, 1, 1))
    weights = {name: abs(normal(*shape, seed=i)) for i, (name, shape) in enumerate(shapes.items())}
    weights |= {"low": np.float32(0), "high": np.float32(6), "flat": [0, -1]}
    return model_of(nodes, {"x": ["batch", 3, "height", "width"]}, weights)


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    onnx.save(classifier(), path, save_as_external_data=True, location="data", size_threshold=100)
    return path


def set_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        if entry.key == key:
            entry.value = value
    path.write_bytes(model.SerializeToString())


def test_a_model_offers_its_tensors_by_name():
    model = load(classifier())
    assert {name: x.shape for name, x in model.inputs.items()} == {"x": (None, 3, None, None)}
    assert model.outputs == {"y": model.tensors["y"]}
    assert model.tensors["conv"].shape == (None, 4, None, None)
    assert model.variables == {}


def test_preprocessing_goes_in_front():
    pixels = tc.placeholder("float32", [None, 6, 5, 3])
    model = load(classifier(), inputs={"x": tc.transpose(pixels, [0, 3, 1, 2])})
    result = tc.Session("numpy").run(model.outputs["y"], {pixels: IMAGES.transpose(0, 2, 3, 1)})
    assert_all_close([result], run_tfconv(classifier(), IMAGES))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"image": IMAGES}, r"no input 'image'.*\['x'\]"),
        ({"x": IMAGES[0]}, r"\[3, 6, 5\]"),
        ({"x": tc.placeholder("float64", IMAGES.shape)}, "float64"),
    ],
)
def test_inputs_must_fit(inputs, message):
    with pytest.raises(tc.Error, match=message):
        load(classifier(), inputs=inputs)


def test_only_weights_biases_scales_and_offsets_are_trainable():
    model = load(classifier(), trainable=True)
    assert set(model.variables) == {"w", "b", "scale", "offset", "dense", "dense_bias"}
    assert model.variables["w"].shape == (4, 3, 3, 3)
    assert_all_close(
        run_tfconv(classifier(), IMAGES, trainable=True), run_tfconv(classifier(), IMAGES)
    )


def test_a_statistic_that_shares_its_initializer_with_a_weight_stays_fixed():
    node = make_node(
        "BatchNormalization", ["x", "ones", "zeros", "zeros", "ones"], ["y"], epsilon=0.0
    )
    weights = {"ones": np.ones(3, "float32"), "zeros": np.zeros(3, "float32")}
    model = load(model_of([node], {"x": IMAGES.shape}, weights), trainable=True)
    session = tc.Session("numpy")
    session.run(tc.assign(model.variables["ones"], 4 * weights["ones"]))
    assert_all_close([session.run(model.outputs["y"], {model.inputs["x"]: IMAGES})], [4 * IMAGES])


def test_a_trained_model_is_saved_with_its_new_weights(tmp_path):
    model, session = load(classifier(), trainable=True), tc.Session("numpy")
    x, y, variables = model.inputs["x"], model.outputs["y"], list(model.variables.values())
    before = session.run(y, {x: IMAGES})
    gradients = tc.gradients(tc.reduce_mean(y * y), variables)
    steps = [tc.assign_add(v, -1e-3 * g) for v, g in zip(variables, gradients, strict=True)]
    session.run(tc.group(*steps), {x: IMAGES})
    after = session.run(y, {x: IMAGES})
    assert np.square(after).sum() < np.square(before).sum()

    with pytest.raises(tc.ArgumentError, match="session="):
        save(tmp_path / "tuned.onnx", model.inputs, model.outputs)
    save(tmp_path / "tuned.onnx", model.inputs, model.outputs, session)
    assert_all_close(run_tfconv(tmp_path / "tuned.onnx", IMAGES), [after])


def test_all_unsupported_ops_are_listed_at_once():
    nodes = [
        make_node("Det", ["x"], ["a"]),
        make_node("Det", ["a"], ["b"]),
        make_node("Relu", ["b"], ["c"], domain="com.example"),
        make_node("NonZero", ["c"], ["y"]),
    ]
    model = model_of(nodes, {"x": [2, 2]})
    with pytest.raises(UnsupportedError, match=r"Det \(2\), NonZero \(1\), com.example.Relu \(1\)"):
        load(model)
    assert not Backend.is_compatible(model)


@pytest.fixture(params=["bytes", "file"])
def stored(request, tmp_path, monkeypatch):
    """Turns data into what `load` is given. From a file, it reads the filter in place."""
    monkeypatch.setattr(outline, "SMALLEST_LEFT_BYTES", 100)

    def write(data):
        (tmp_path / "model.onnx").write_bytes(data)
        return tmp_path / "model.onnx"

    return write if request.param == "file" else bytes


def test_a_file_cut_anywhere_is_refused(stored):
    data = classifier().SerializeToString()
    for length in range(len(data)):
        with pytest.raises(InvalidModelError):
            load(stored(data[:length]))


def test_a_changed_byte_gives_a_model_or_one_of_our_errors(stored):
    data, random, refused = classifier().SerializeToString(), np.random.default_rng(0), 0
    for position in range(len(data)):
        changed = data[:position] + random.bytes(1) + data[position + 1 :]
        try:
            load(stored(changed), trainable=position % 2)
        except tc.Error:
            refused += 1
    assert 0 < refused < len(data)


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04" + bytes(60), b'{"model": 1}'])
def test_a_file_of_another_kind_is_named(tmp_path, content):
    (tmp_path / "other.onnx").write_bytes(content)
    with pytest.raises(InvalidModelError, match=r"other\.onnx is truncated or is not an ONNX"):
        load(tmp_path / "other.onnx")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([make_node("Relu", ["b"], ["a"]), make_node("Relu", ["a"], ["b"])], "reads 'b'"),
        ([make_node("Relu", ["x"], ["x"])], "'x' twice"),
        ([make_node("Conv", ["x"], ["y"], name="first")], "first"),
        ([make_node("Softmax", ["x"], ["y"], axis="last")], "axis"),
    ],
)
def test_a_malformed_graph_is_refused(nodes, message):
    with pytest.raises(InvalidModelError, match=message):
        load(model_of(nodes, {"x": [2]}))


@pytest.mark.parametrize("extent", [5, -4, 2**50])
def test_a_weight_must_have_the_size_it_claims(stored, extent):
    model = classifier()
    model.graph.initializer[0].dims[0] = extent
    with pytest.raises(tc.Error, match="tensor 'w'"):
        load(stored(model.SerializeToString()))


def test_a_large_weight_is_copied_once_even_through_a_link(tmp_path):
    weights = normal(2**20)
    model = model_of([make_node("Mul", ["x", "w"], ["y"])], {"x": []}, {"w": weights})
    onnx.save(model, tmp_path / "blob")
    (tmp_path / "links").mkdir()
    (path := tmp_path / "links" / "model.onnx").symlink_to(tmp_path / "blob")
    assert_all_close(run_tfconv(path, 1), [weights], tolerance=0)
    tracemalloc.start()
    load(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.2 * weights.nbytes


def test_external_data_is_read(external):
    assert_all_close(run_tfconv(external, IMAGES), run_tfconv(classifier(), IMAGES), tolerance=0)
    with pytest.raises(InvalidModelError, match="by its path"):
        load(external.read_bytes())


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_must_lie_in_the_models_folder(external, tmp_path, way):
    outside = (external.parent / "data").rename(tmp_path / "data")
    if way == "link":
        (external.parent / "data").symlink_to(outside)
    else:
        set_entry(external, "location", "../data" if way == "relative" else str(outside))
    with pytest.raises(InvalidModelError, match="outside the model's folder"):
        load(external)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("location", "gone", "missing"), ("offset", "8", "truncated"), ("length", "4", "claims 4")],
)
def test_damaged_external_data_is_refused(external, key, value, message):
    set_entry(external, key, value)
    with pytest.raises(InvalidModelError, match=message):
        load(external)


def test_without_onnx_the_import_names_the_install_command():
    code = "import sys; sys.modules['onnx'] = None; import tfconv.interop.onnx"
    assert "pip install 'tfconv[onnx]'" in run_python("-c", code, status=1)


def test_the_example_in_the_docs_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run_example_in("onnx.md")
    assert list(load(tmp_path / "model.onnx").outputs) == ["features"]
