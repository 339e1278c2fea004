"""The examples and the README's code do what they say."""

import re

import numpy as np
import pytest
from PIL import Image
from skimage import data

from tests.processes import REPOSITORY, run_python


@pytest.fixture
def run_example(tmp_path):
    def run(name, *arguments, **options):
        return run_python(REPOSITORY / "examples" / name, *arguments, cwd=tmp_path, **options)

    return run


def test_the_readme_example_prints_what_its_comment_says():
    readme = (REPOSITORY / "README.md").read_text("utf-8")
    code = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    assert run_python("-c", code).strip() == code.rpartition("# ")[2].strip()


@pytest.mark.parametrize(
    ("own_shape", "input_shape"),
    [(None, (8, 56, 56, 64)), ((20, 30), (1, 20, 30, 1)), ((20, 30, 3), (1, 20, 30, 3))],
)
def test_quickstart_reports_adjoint_gradients(run_example, tmp_path, own_shape, input_shape):
    arguments = []
    if own_shape:
        np.save(tmp_path / "own.npy", np.random.default_rng(0).integers(0, 256, own_shape, "uint8"))
        arguments = ["own.npy"]
    output = run_example("quickstart.py", *arguments)

    assert f"input {input_shape} -> output {(*input_shape[:3], 64)}" in output
    assert "GFLOP/s" in output
    energy, *through_gradients = map(float, re.findall(r"<\w+, \w+> += (\S+)", output))
    assert energy > 0
    assert through_gradients == pytest.approx([energy, energy], rel=1e-5)


def test_quickstart_explains_an_unsuitable_array(run_example, tmp_path):
    np.save(tmp_path / "signal.npy", np.ones(5))
    assert "2, 3 or 4 axes" in run_example("quickstart.py", "signal.npy", status=2)


def squared_error(truth, path):
    with Image.open(path) as picture:
        return np.mean((np.asarray(picture, float) - truth) ** 2)


def test_deblur_halves_the_squared_error_of_its_photograph(run_example, tmp_path):
    run_example("deblur.py")
    truth = data.astronaut()[6:-6, 6:-6]
    before, after = (
        squared_error(truth, tmp_path / "deblurred" / name) for name in ("before.png", "after.png")
    )
    assert after < before / 2


def test_deblur_restores_a_picture_that_is_already_blurred(run_example, tmp_path):
    sharp = data.camera()[60:200, 180:340]
    Image.fromarray(sharp).save(tmp_path / "own.png")
    run_example("deblur.py", "own.png", "--radius=3", "--iterations=0", "--output=first")
    run_example("deblur.py", "first/before.png", "--radius=3", "--already-blurred")

    truth = sharp[3:-3, 3:-3, np.newaxis]
    before = squared_error(truth, tmp_path / "first" / "before.png")
    assert squared_error(truth, tmp_path / "deblurred" / "after.png") < before / 2


def test_deblur_explains_a_missing_picture(run_example):
    assert "absent.png" in run_example("deblur.py", "absent.png", status=2)


def held_out_accuracy(output):
    return float(re.search(r"held-out accuracy ([\d.]+)%", output)[1])


@pytest.mark.slow
def test_digits_reaches_98_percent_and_plots(run_example, tmp_path):
    assert held_out_accuracy(run_example("digits.py")) >= 98
    with Image.open(tmp_path / "digits.png") as picture:
        assert len(picture.getcolors(2**24)) > 10


@pytest.mark.peer
def test_onnx_runtime_gives_the_fine_tuned_outputs(run_example, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert held_out_accuracy(run_example("fine_tune.py")) >= 95
    held_out = dict(np.load(tmp_path / "fine-tuned" / "held_out.npz"))
    session = onnxruntime.InferenceSession(tmp_path / "fine-tuned" / "after.onnx")
    (logits,) = session.run(None, {"image": held_out["image"].astype("float32")})
    np.testing.assert_allclose(logits, held_out["logits"], atol=1e-3)


@pytest.mark.slow
def test_sequences_learns_the_digits(run_example):
    assert held_out_accuracy(run_example("sequences.py")) >= 96


def test_deconvolve_sharpens_the_photograph(run_example, tmp_path):
    before, after = map(float, re.findall(r"([\d.]+) dB", run_example("deconvolve.py")))
    assert after > before + 5
    assert (tmp_path / "deconvolved.png").exists()


@pytest.mark.slow
def test_large_volume_keeps_the_mean_of_each_block(run_example, tmp_path):
    run_example("large_volume.py", "--slices", "20")
    result = pytest.importorskip("zarr").open_array(tmp_path / "smoothed.zarr")
    np.testing.assert_allclose(result[0, 25, [25, 75, 49]], [0, 1, 0.4], atol=0.01)
