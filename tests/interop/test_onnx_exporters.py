"""What PyTorch's two exporters write loads, and computes what PyTorch does."""

import math

import pytest

from tests.interop.onnx_models import assert_all_close, normal, run_tfconv
from tfconv.interop.onnx import load

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore")]

# Each network's input when it is exported, and one of another size.
SHAPES = {
    "Classifier": ((2, 3, 37, 42), (1, 3, 48, 31)),
    "Generator": ((2, 3, 22, 26), (3, 3, 17, 32)),
    "Signal": ((2, 3, 30), (1, 3, 45)),
    "Volume": ((2, 3, 6, 7, 8), (1, 3, 5, 4, 9)),
}


def export(name, exporter, dynamic, path):
    torch = pytest.importorskip("torch")
    from tests.interop import torch_models

    torch.manual_seed(0)
    module = torch_models.with_statistics(getattr(torch_models, name)())
    shape = SHAPES[name][0]
    axes = [0, *range(2, len(shape))] if dynamic else []
    if exporter == "dynamo":
        pytest.importorskip("onnxscript")
        options = {"dynamic_shapes": [dict.fromkeys(axes, torch.export.Dim.AUTO)]}
    else:
        options = {"dynamo": False, "opset_version": exporter, "dynamic_axes": {"x": axes}}
    torch.onnx.export(module, (torch.zeros(shape),), path, input_names=["x"], **options)
    return module, lambda x: module(torch.from_numpy(x)).detach().numpy()


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("exporter", [11, 20, "dynamo"])
@pytest.mark.parametrize("name", SHAPES)
def test_an_exported_network_matches_pytorch(tmp_path, name, exporter, dynamic):
    _, pytorch = export(name, exporter, dynamic, tmp_path / "model.onnx")
    for shape, engine in zip(SHAPES[name][: 1 + dynamic], ["cpu", "numpy"], strict=False):
        x = normal(*shape)
        assert_all_close(run_tfconv(tmp_path / "model.onnx", x, engine=engine), [pytorch(x)], 1e-4)


@pytest.mark.parametrize("exporter", [11, 20, "dynamo"])
def test_the_variables_are_pytorchs_parameters(tmp_path, exporter):
    module, _ = export("Generator", exporter, False, tmp_path / "model.onnx")
    variables = load(tmp_path / "model.onnx", trainable=True).variables.values()
    sizes = sorted(math.prod(variable.shape) for variable in variables)
    assert sizes == sorted(parameter.numel() for parameter in module.parameters())
